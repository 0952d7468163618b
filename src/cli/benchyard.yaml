# Benchyard's settings. Relative paths start at this file.
listen: 127.0.0.1:7070
data: ./data
lab: { url: ./lab, branch: main } # a path or a git URL; the server reads what is committed
providers:
  here:
    kind: KIND
    # Benches get what the host has. Idle ones use almost no CPU, so more can be promised:
    # capacity: { cpus: 16, memory: 32GiB }
