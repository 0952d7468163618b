# yaml-language-server: $schema=../../schemas/recipe.json
description: "`inject-fault` makes one chosen call of one program fail"
steps:
  - package: [strace]
  - file: /usr/local/bin/inject-fault
    source: inject-fault
    mode: "0755"
