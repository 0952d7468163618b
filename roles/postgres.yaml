# yaml-language-server: $schema=../schemas/role.json
description: PostgreSQL 15; root reaches the database `test` with `psql test`
image: debian-12
include: [base]
recipes: [postgres]
ready: pg_isready --quiet
