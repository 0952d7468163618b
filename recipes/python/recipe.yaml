# yaml-language-server: $schema=../../schemas/recipe.json
description: Python 3 with pytest and venv
needs: [base]
steps:
  - package: [python3, python3-pytest, python3-venv]
    timeout: 30m
