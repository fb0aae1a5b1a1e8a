# Run it with: promtool test rules configs/monitoring/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'brim_ledger_failing{instance="a"}', values: 0x20 1x10}
      # Most requests are flex.
      - {series: 'brim_requests_total{instance="a", outcome="stop"}', values: 0+500x30}
      - {series: 'brim_requests_with_targets_total{instance="a", outcome="stop"}', values: 0+100x30}
      - {series: 'brim_requests_with_targets_total{instance="a", outcome="invalid"}', values: 0+900x30}
      - {series: 'brim_requests_on_target_total{instance="a"}', values: 0+95x15 1475+50x15}
      - {series: 'brim_capacity_used_ratio{instance="a"}', values: 0.5x30}
    promql_expr_test:
      - {eval_time: 15m, expr: ALERTS, exp_samples: []}
      - eval_time: 30m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="BrimLedgerFailing"}', value: 1}
          - {labels: '{alertname="BrimMissingTargets"}', value: 1}
