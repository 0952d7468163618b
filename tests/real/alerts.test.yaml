# For `promtool test rules`. Each alert is silent at first, and then the only one that fires.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard",instance="a"}', values: 1x9 0x60 }
      - { series: 'up{job="benchyard",instance="b"}', values: 0x70 }
    promql_expr_test:
      - { eval_time: 11m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 13m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardDown"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_provider_up{provider="kvm1"}', values: 1x9 0x60 }
      - { series: 'benchyard_provider_draining{provider="kvm1"}', values: 0x70 }
      - { series: 'benchyard_provider_up{provider="drained"}', values: 0x70 }
      - { series: 'benchyard_provider_draining{provider="drained"}', values: 1x70 }
    promql_expr_test:
      - { eval_time: 14m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 16m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardProviderDown",provider="kvm1"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_data_free_bytes', values: 11x9 9x60 }
      - { series: 'benchyard_data_size_bytes', values: 100x70 }
    promql_expr_test:
      - { eval_time: 14m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 16m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardDiskFull"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_runs_finished_total{verdict="errored"}', values: 0+1x70 }
      - { series: 'benchyard_runs_finished_total{verdict="passed"}', values: 0+20x30 600x40 }
    promql_expr_test:
      - { eval_time: 30m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 60m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardRunsError",verdict="errored"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_leases_oldest_wait_seconds', values: 0+60x70 }
    promql_expr_test:
      - { eval_time: 7m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 9m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardLongWait"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_benches_wanted_warm{role="web"}', values: 2x70 }
      - { series: 'benchyard_benches{role="web",state="warm"}', values: 1x9 0x60 }
      - { series: 'benchyard_benches{role="web",state="starting"}', values: 0x70 }
      - { series: 'benchyard_benches_wanted_warm{role="cold"}', values: 0x70 }
      - { series: 'benchyard_benches{role="cold",state="warm"}', values: 0x70 }
    promql_expr_test:
      - { eval_time: 39m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 41m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardPoolEmpty",role="web"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_role_broken{role="web"}', values: 0x9 1x60 }
    promql_expr_test:
      - { eval_time: 24m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 26m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardRoleBroken",role="web"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_lab_fetch_failing', values: 0x9 1x60 }
    promql_expr_test:
      - { eval_time: 24m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 26m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardLabUnreachable"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'benchyard_outbox_oldest_wait_seconds', values: 0+60x70 }
    promql_expr_test:
      - { eval_time: 30m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 32m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardOutboxStuck"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'up{job="benchyard"}', values: 1x70 }
      - { series: 'process_open_fds{job="benchyard"}', values: 79x9 81x60 }
      - { series: 'process_max_fds{job="benchyard"}', values: 100x70 }
      - { series: 'process_open_fds{job="other"}', values: 99x70 }
      - { series: 'process_max_fds{job="other"}', values: 100x70 }
    promql_expr_test:
      - { eval_time: 14m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 16m
        expr: sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="BenchyardDescriptorsLow",job="benchyard"}', value: 1 }]
