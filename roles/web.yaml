# yaml-language-server: $schema=../schemas/role.json
description: nginx in front of a small shop on PostgreSQL, with pytest
image: debian-12
include: [base]
recipes: [nginx, shop]
attributes:
  shop: { greeting: Welcome to the shop }
ready: curl -fsS localhost/health
pool: { warm: 1, max: 8 }
