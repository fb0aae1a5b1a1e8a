groups:
  - name: brim
    rules:
      - alert: BrimDown
        expr: up{job="brim"} == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: brim does not answer.

      - alert: BrimLedgerFailing
        expr: brim_ledger_failing == 1
        labels: {severity: page}
        annotations:
          summary: The ledger can't be written. Free its disk before brim stops, or the receipts in memory are lost.

      - alert: BrimEngineFailing
        expr: brim_engine_up == 0 or increase(brim_engine_restarts_total[15m]) > 2
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The engine is down, or keeps being lost. See the server's log.

      - alert: BrimMissingTargets
        expr: |
          sum by (instance, model) (rate(brim_requests_on_target_total[5m]))
            / sum by (instance, model) (rate(brim_requests_with_targets_total{outcome!~"invalid|cancelled|stalled"}[5m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Under 90% of requests meet their latency targets. See what limits the batch.

      - alert: BrimFailingRequests
        expr: sum by (instance, model) (increase(brim_requests_total{outcome="failed"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests are failing. See the server's log.

      - alert: BrimNearCapacity
        expr: avg_over_time(brim_capacity_used_ratio[10m]) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Little headroom is left. Unless flex work is what fills it, add a replica.

      - alert: BrimMostlyUnused
        expr: avg_over_time(brim_capacity_used_ratio[6h]) < 0.1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: Under a tenth of the device is used. Back-fill it with flex work, or run brim plan.

      - alert: BrimKvPoolFull
        expr: rate(brim_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are preempted and computed again. Raise engine.kv_cache_mib.

      - alert: BrimHostBound
        expr: avg_over_time(brim_waterfall_ratio{part="host_bound"}[5m]) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The device waits for its host. Give brim cores that nothing else uses.

      - alert: BrimConfigNotLoaded
        expr: brim_config_reload_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The config file has a fault, so the old one is still in use. See the server's log.

      - alert: BrimTenantSlow
        expr: |
          histogram_quantile(0.9, sum by (instance, model, tenant, class, le) (rate(brim_tenant_ttft_seconds_bucket{class!="flex"}[5m])))
            > on (instance, model) group_left 2 * max by (instance, model) (brim_target_seconds{kind="ttft"})
          or
          histogram_quantile(0.9, sum by (instance, model, tenant, class, le) (rate(brim_tenant_tpot_seconds_bucket{class!="flex"}[5m])))
            > on (instance, model) group_left 2 * max by (instance, model) (brim_target_seconds{kind="tpot"})
        for: 10m
        labels: {severity: warning}
        annotations:
          # Each bucket is twice as wide as the last, so a nearer limit could fire for a tenant that is on target.
          summary: A tenth of this tenant's answers in this class take about twice a latency target, or longer.

      - alert: BrimBudgetSpent
        expr: brim_budget_remaining_usd == 0 and brim_budget_usd > 0
        labels: {severity: warning}
        annotations:
          summary: The tenant has spent its budget, so its requests are refused until the period ends.

      - alert: BrimBudgetLow
        expr: brim_budget_remaining_usd > 0 and brim_budget_remaining_usd < 0.1 * brim_budget_usd
        labels: {severity: warning}
        annotations:
          summary: Under a tenth of the tenant's budget is left.

      - alert: BrimBudgetRunningOut
        expr: |
          predict_linear(brim_budget_remaining_usd{period="month"}[6h], 3 * 86400) < 0
            and on () days_in_month() - day_of_month() >= 3
        for: 1h
        labels: {severity: info}
        annotations:
          summary: At the last six hours' pace, the tenant's budget for the month is gone within three days.
