#!/bin/sh
# Writes the settings, the files to send, and the roles and jobs that the script names.
# Usage: set-up.sh TIMES PORT RECEIVER
set -eu
mkdir -p lab/images lab/roles lab/jobs upload

cat >benchyard.yaml <<END
listen: 127.0.0.1:$2
lab: { url: $PWD/lab, poll: 1h }
public_url: http://127.0.0.1:$2
public_badges: [quick]
notify:
  hook: { kind: webhook, url: "http://$3/", secret: { file: $PWD/hook.key } }
providers:
  many: { kind: simulated }
  spare: { kind: simulated }
END
# A restored copy must not reach the containers of the installation that it is a copy of.
cp benchyard.yaml simulated.yaml
echo '  here: { kind: podman, capacity: { cpus: 8, memory: 8GiB } }' >>benchyard.yaml
echo key >hook.key
seq 1000 >upload/file
tar -cf upload.tar -C upload file

cd lab
echo 'container: { rootfs: /run/fixtures/tiny/rootfs.tar }' >images/tiny.yaml
echo '{ image: tiny, runs_on: [many], pool: { warm: 3 } }' >roles/plain.yaml
echo '{ image: tiny, runs_on: [many], pool: { max: 1 } }' >roles/scarce.yaml
echo '{ image: tiny, runs_on: [here], size: { memory: 128MiB } }' >roles/real.yaml
echo '{ role: plain, steps: [run: "true"] }' >jobs/quick.yaml
echo '{ role: plain, steps: [run: "true"], monitor: { rules: [heartbeat: 1s], healthy_for: 1d } }' >jobs/watch.yaml
echo "{ role: scarce, concurrency: 1, matrix: { part: [$(seq -s, $((20 * $1)))] }, steps: [run: 'true'] }" >jobs/queue.yaml
cat >jobs/suite.yaml <<END
role: real
results: [tests.xml]
artifacts: [out/*]
quarantine: true
keep: { on: failure, for: 2h }
steps:
  - run: |
      mkdir out; for file in \$(seq $((100 * $1))); do echo \$file > out/\$file.txt; done
      { echo '<testsuite>'; seq $((2000 * $1)) | sed 's/.*/<testcase classname="shop.Cart" name="adds &"\/>/'
        seq 10 | sed 's/.*/<testcase name="odd &"><failure\/><\/testcase>/'; echo '</testsuite>'; } > tests.xml
      for line in \$(seq $((10000 * $1))); do echo "line \$line of what a build prints"; done
END
git init -q -b main
git config user.name Benchmark
git config user.email benchmark@example.com
git config gc.auto 0
git add -A
git commit -qm first
