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

  - interval: 5m
    input_series:
      - {series: 'brim_budget_usd{tenant="spent", period="day"}', values: 100x24}
      - {series: 'brim_budget_remaining_usd{tenant="spent", period="day"}', values: 0x24}
      - {series: 'brim_budget_usd{tenant="low", period="day"}', values: 100x24}
      - {series: 'brim_budget_remaining_usd{tenant="low", period="day"}', values: 9x24}
      - {series: 'brim_budget_usd{tenant="steady", period="month"}', values: 100x24}
      - {series: 'brim_budget_remaining_usd{tenant="steady", period="month"}', values: 90-0.01x24}
    promql_expr_test:
      - eval_time: 2h
        expr: count by (alertname, tenant) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="BrimBudgetSpent", tenant="spent"}', value: 1}
          - {labels: '{alertname="BrimBudgetLow", tenant="low"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'brim_budget_remaining_usd{tenant="hasty", period="month"}', values: 90-0.1x120}
      - {series: 'brim_target_seconds{instance="a", model="m", kind="ttft"}', values: 2x120}
      - {series: 'brim_tenant_ttft_seconds_bucket{instance="a", model="m", tenant="slow", class="default", le="5.12"}', values: 0x120}
      - {series: 'brim_tenant_ttft_seconds_bucket{instance="a", model="m", tenant="slow", class="default", le="+Inf"}', values: 0+9x120}
      - {series: 'brim_tenant_ttft_seconds_bucket{instance="a", model="m", tenant="quick", class="default", le="2.56"}', values: 0+9x120}
      - {series: 'brim_tenant_ttft_seconds_bucket{instance="a", model="m", tenant="quick", class="default", le="+Inf"}', values: 0+9x120}
    promql_expr_test:
      - eval_time: 2h
        expr: count by (alertname, tenant) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="BrimBudgetRunningOut", tenant="hasty"}', value: 1}
          - {labels: '{alertname="BrimTenantSlow", tenant="slow"}', value: 1}
