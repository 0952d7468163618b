# yaml-language-server: $schema=../../schemas/recipe.json
description: Playwright for pytest in /opt/playwright, to drive the system's Chromium
needs: [chromium, python]
attributes:
  playwright: { pip_options: "" }
steps:
  # For the Node.js in its wheel.
  - package: [libatomic1]
  - run: |
      python3 -m venv /opt/playwright
      /opt/playwright/bin/pip install --quiet {{ playwright.pip_options }} playwright==1.66.1 pytest-playwright==0.10.0
