# yaml-language-server: $schema=../../schemas/recipe.json
description: Everyday tools, and an unprivileged user
attributes:
  base: { user: tester }
steps:
  - package: [curl, less]
  - user: "{{ base.user }}"
