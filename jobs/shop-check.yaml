# yaml-language-server: $schema=../schemas/job.json
description: Checks that the shop answers. Try `benchyard start shop-check --follow`.
role: web
# on:
#   schedule: { cron: "0 3 * * *", zone: Europe/Berlin }
#   push: { repo: https://git.example.com/shop.git, branches: [main] }
parameters:
  page: { default: /health, description: The page to ask for }
steps:
  - name: ask for the page
    run: curl -fsS "localhost$BENCHYARD_PARAM_PAGE"
  - name: keep nginx's log
    run: cp /var/log/nginx/access.log .
    always: true
artifacts: [access.log]
keep: { on: failure, for: 30m }
