# yaml-language-server: $schema=../schemas/role.json
description: Debian 12 with everyday tools
image: debian-12
recipes: [base]
size: { memory: 512MiB }
