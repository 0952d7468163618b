# yaml-language-server: $schema=../schemas/job.json
description: Replays recorded traffic against a small service
role: toolbox
client: true
parameters:
  program: { default: right, choices: [right, faulty], description: Which version of the program to test }
steps:
  - name: start the service
    run: |
      PROGRAM=$BENCHYARD_PARAM_PROGRAM python3 /srv/examples/library.py 8000 >service.log 2>&1 &
      until curl -fso /dev/null localhost:8000/books; do sleep 0.1; done
    timeout: 1m
  - run: benchyard traffic replay /srv/examples/cases --target http://localhost:8000 --junit report.xml
results: [report.xml]
