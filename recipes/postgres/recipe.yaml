# yaml-language-server: $schema=../../schemas/recipe.json
description: PostgreSQL, with a database that root owns
needs: [base]
attributes:
  postgres: { version: 15, database: test }
steps:
  - package: [postgresql]
    timeout: 30m # minutes, on an emulated VM
  - file: /etc/postgresql/{{ postgres.version }}/main/conf.d/bench.conf
    content: |
      # A bench is thrown away, so its data need not survive a power cut.
      fsync = off
    restart: postgresql@{{ postgres.version }}-main
  - service: postgresql@{{ postgres.version }}-main
  - run: createuser --superuser root
    user: postgres
    unless: psql -tAc '\du' | grep -q '^root|'
  - run: createdb {{ postgres.database | quote }}
    unless: psql -c '' {{ postgres.database | quote }} 2>/dev/null
