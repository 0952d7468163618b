# yaml-language-server: $schema=../../schemas/recipe.json
description: Chromium without a screen, and its WebDriver where Benchyard's endpoint expects it
needs: [base]
steps:
  - package: [chromium, chromium-driver, fonts-dejavu-core]
    timeout: 30m
  # The bench is the sandbox.
  - file: /etc/chromium.d/bench
    content: |
      export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --headless --no-sandbox --disable-gpu --disable-dev-shm-usage"
  - service: chromedriver
    command: chromedriver --port=4444
  - file: /usr/local/bin/open-session-ahead
    source: open-session-ahead
    mode: "0755"
  - run: open-session-ahead
    each_bench: true
