# yaml-language-server: $schema=../schemas/job.json
description: A browser test, whose failure shows its screenshot on the run's page
role: chrome
parameters:
  program: { default: right, choices: [right, faulty], description: Which version of the program to test }
steps:
  - run: PROGRAM=$BENCHYARD_PARAM_PROGRAM /opt/playwright/bin/python -m pytest /srv/examples/test_page.py
      --screenshot only-on-failure --output screenshots --junitxml report.xml
results: [report.xml]
artifacts: [screenshots]
