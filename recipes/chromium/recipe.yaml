# yaml-language-server: $schema=../../schemas/recipe.json
description: Chromium without a screen, and its WebDriver where Benchyard's endpoint expects it
needs: [base]
attributes:
  chromium:
    # Of the browser that waits on each warm bench. A client that asks for no more gets it at once.
    capabilities:
      pageLoadStrategy: normal
      goog:chromeOptions: { args: [--headless, --headless=new, --no-sandbox, --disable-gpu, --disable-dev-shm-usage] }
steps:
  - package: [chromium, chromium-driver, fonts-dejavu-core]
    timeout: 30m
  # The bench is the sandbox.
  - file: /etc/chromium.d/bench
    content: |
      export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --headless --no-sandbox --disable-gpu --disable-dev-shm-usage"
  - service: chromedriver
    command: chromedriver --port=4444
  - file: /etc/webdriver-capabilities.json
    content: "{{ chromium.capabilities | tojson }}"
  - file: /usr/local/bin/open-session-ahead
    source: open-session-ahead
    mode: "0755"
  - run: open-session-ahead
    each_bench: true
