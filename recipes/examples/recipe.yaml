# yaml-language-server: $schema=../../schemas/recipe.json
description: The programs and tests of the example jobs, in /srv/examples. Yours would come from a checkout.
needs: [python]
steps:
  - directory: /srv/examples
  - directory: /srv/examples/cases
  - { file: /srv/examples/chance.py, source: chance.py }
  - { file: /srv/examples/flusher.py, source: flusher.py }
  - { file: /srv/examples/library.py, source: library.py }
  - { file: /srv/examples/save.py, source: save.py }
  - { file: /srv/examples/test_chance.py, source: test_chance.py }
  - { file: /srv/examples/test_flusher.py, source: test_flusher.py }
  - { file: /srv/examples/test_page.py, source: test_page.py }
  - { file: /srv/examples/test_save.py, source: test_save.py }
  - { file: /srv/examples/cases/GET-books-id-3d0830.json, source: cases/GET-books-id-3d0830.json }
  - { file: /srv/examples/cases/POST-loans-ff52c8.json, source: cases/POST-loans-ff52c8.json }
