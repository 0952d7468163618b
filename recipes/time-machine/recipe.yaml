# yaml-language-server: $schema=../../schemas/recipe.json
description: "`time-machine DATE PROGRAM` starts one program at that date"
steps:
  - package: [libfaketime]
  # The monotonic clock stays real, or Python's timed locks would hang. libfaketime 0.9.10 then still shifts
  # `clock_nanosleep`, which breaks `time.sleep`, so this copy doesn't offer that function.
  - run: >
      LC_ALL=C sed '0,/clock_nanosleep/s//spare_nanosleep/' /usr/lib/*/faketime/libfaketimeMT.so.1
      >/usr/local/lib/libfaketime-time-machine.so
  - file: /usr/local/bin/time-machine
    source: time-machine
    mode: "0755"
