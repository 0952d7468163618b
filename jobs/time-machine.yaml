# yaml-language-server: $schema=../schemas/job.json
description: Tests a 3 a.m. flush at any hour
role: toolbox
steps:
  - run: pytest /srv/examples/test_flusher.py --junitxml report.xml
results: [report.xml]
