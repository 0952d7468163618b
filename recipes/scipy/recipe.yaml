# yaml-language-server: $schema=../../schemas/recipe.json
description: SciPy, for statistical checks
needs: [python]
steps:
  - package: [python3-scipy]
    timeout: 30m
