# yaml-language-server: $schema=../schemas/role.json
description: Chromium, for Selenium through the server's WebDriver endpoint, and for Playwright
image: debian-12
recipes: [chromium, playwright, examples]
ready: curl -fsS localhost:4444/status
pool: { warm: auto, max: 8 }
