# Benchyard's settings; see /usr/share/doc/benchyard/docs/settings.md.
# After a change: systemctl restart benchyard. That ends no lease.
listen: 127.0.0.1:7070
data: /var/lib/benchyard/data
lab: { url: /var/lib/benchyard/lab, branch: main } # a path or a git URL; the server reads what is committed
providers:
  here: { kind: podman }
