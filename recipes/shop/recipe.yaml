# yaml-language-server: $schema=../../schemas/recipe.json
description: A small shop that keeps its items in PostgreSQL; replace it with your own service
needs: [postgres, python]
attributes:
  shop: { port: 8000, greeting: Welcome to the shop }
steps:
  - package: [python3-psycopg2]
  - user: shop
  - directory: /srv/shop
  - file: /srv/shop/shop.py
    source: shop.py
    restart: shop
  - file: /srv/shop/schema.sql
    source: schema.sql
  - run: createuser shop && createdb --owner=shop shop
    unless: psql -c '' shop 2>/dev/null
  - run: psql --quiet --set=ON_ERROR_STOP=1 --file=/srv/shop/schema.sql
    user: shop
    unless: psql -c 'TABLE items' >/dev/null 2>&1
  - template: /srv/shop/settings.json
    source: settings.json.j2
    restart: shop
  - file: /etc/systemd/system/shop.service
    source: shop.service
    restart: shop
  - service: shop
