# Example alerts for Prometheus, for a scrape job named `benchyard`. See docs/monitoring.md.
groups:
  - name: benchyard
    rules:
      - alert: BenchyardDown
        expr: max(up{job="benchyard"}) == 0 or absent(up{job="benchyard"})
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "No server answers, or the scrape's token is refused." }

      - alert: BenchyardProviderDown
        expr: benchyard_provider_up == 0 unless benchyard_provider_draining == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Provider {{ $labels.provider }} is away; `benchyard providers` says why." }

      - alert: BenchyardDiskFull
        expr: benchyard_data_free_bytes / benchyard_data_size_bytes < 0.1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "The data folder's disk is over 90% full; lower `retention`, or add room." }

      - alert: BenchyardRunsError
        expr: |
          increase(benchyard_runs_finished_total{verdict="errored"}[30m]) >= 3
          and ignoring (verdict)
          increase(benchyard_runs_finished_total{verdict="errored"}[30m])
            > ignoring (verdict) 0.1 * sum without (verdict) (increase(benchyard_runs_finished_total[30m]))
        labels: { severity: warning }
        annotations: { summary: "Over a tenth of the runs are errored; `benchyard runs` says why." }

      - alert: BenchyardLongWait
        expr: benchyard_leases_oldest_wait_seconds > 300
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "A lease has waited for over 5 minutes; `benchyard leases` says why." }

      - alert: BenchyardPoolEmpty
        expr: benchyard_benches_wanted_warm > 0 and ignoring (state) benchyard_benches{state="warm"} == 0
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "Role {{ $labels.role }} has had no warm bench for 30 minutes; see `benchyard pools`." }

      - alert: BenchyardRoleBroken
        expr: benchyard_role_broken == 1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Role {{ $labels.role }} is broken; `benchyard pools` says why." }

      - alert: BenchyardLabUnreachable
        expr: benchyard_lab_fetch_failing == 1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The lab can't be fetched, so changes to it don't arrive." }

      - alert: BenchyardOutboxStuck
        expr: benchyard_outbox_oldest_wait_seconds > 1800
        labels: { severity: warning }
        annotations: { summary: "A message has waited for over 30 minutes; `benchyard outbox` says why." }

      - alert: BenchyardDescriptorsLow
        expr: process_open_fds{job="benchyard"} / process_max_fds > 0.8
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The server has used over 80% of its descriptors; raise its hard limit." }
