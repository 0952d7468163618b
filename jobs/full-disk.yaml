# yaml-language-server: $schema=../schemas/job.json
description: Tests that a program survives when the third write to its file fails
role: toolbox
parameters:
  program: { default: right, choices: [right, faulty], description: Which version of the program to test }
steps:
  - run: PROGRAM=$BENCHYARD_PARAM_PROGRAM pytest /srv/examples/test_save.py --junitxml report.xml
results: [report.xml]
