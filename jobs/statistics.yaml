# yaml-language-server: $schema=../schemas/job.json
description: Checks a Bloom filter's false positives, and a weighted choice across workers
role: toolbox
parameters:
  program: { default: right, choices: [right, faulty], description: Which version of the program to test }
steps:
  - run: PROGRAM=$BENCHYARD_PARAM_PROGRAM pytest /srv/examples/test_chance.py --junitxml report.xml
results: [report.xml]
