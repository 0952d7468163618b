# yaml-language-server: $schema=../../schemas/recipe.json
description: nginx in front of one local service
needs: [base]
attributes:
  nginx: { port: 80, upstream: 8000 }
steps:
  - package: [nginx]
  - template: /etc/nginx/sites-available/default
    source: site.conf.j2
    restart: nginx
  - service: nginx
