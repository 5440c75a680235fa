# Each alert has an entry of its name in docs/runbook.md.
groups:
  - name: anteroom-gateway
    rules:
      - alert: AnteroomObjectiveMissed
        expr: |
          (
            sum by (pool, class) (rate(anteroom_ttft_misses_total[5m]))
              / sum by (pool, class) (rate(anteroom_ttft_seconds_count[5m])) > 0.1
            or
            sum by (pool, class) (rate(anteroom_inter_token_misses_total[5m]))
              / sum by (pool, class) (rate(anteroom_inter_token_seconds_count[5m])) > 0.1
          )
          unless on (pool, class) anteroom_class_best_effort == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.class }} streams on {{ $labels.pool }} miss an objective"
      - alert: AnteroomShedding
        expr: |
          sum by (pool, class) (rate(anteroom_refused_requests_total[5m]))
            / sum by (pool, class) (rate(anteroom_offered_requests_total[5m])) > 0.05
          unless on (pool, class) anteroom_class_best_effort == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.class }} requests to {{ $labels.pool }} are refused for lack of capacity"
      - alert: AnteroomNoBackend
        expr: sum by (pool) (rate(anteroom_requests_total{outcome="no_backend"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Requests to {{ $labels.pool }} find no backend"
      - alert: AnteroomBackendsFailing
        expr: |
          sum by (pool) (rate(anteroom_requests_total{outcome=~"backend_error|backend_timeout"}[5m]))
            / sum by (pool) (rate(anteroom_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Backends fail {{ $value | humanizePercentage }} of the requests to {{ $labels.pool }}"
      - alert: AnteroomWorkRecomputed
        expr: |
          sum by (pool) (rate(anteroom_recomputed_tokens_total[15m]))
            / sum by (pool) (rate(anteroom_tokens_total[15m])) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} computes {{ $value | humanizePercentage }} of its tokens again, after cuts"
      - alert: AnteroomLogLinesLost
        expr: sum(rate(anteroom_access_log_dropped_lines_total[5m])) > 0 or sum(rate(anteroom_log_dropped_lines_total[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Log lines are being dropped
      - alert: AnteroomRedisFallback
        expr: sum(max_over_time(anteroom_redis_fallback[1m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Gateways doing without Redis: {{ $value }}"
      - alert: AnteroomConfigurationRefused
        expr: count(anteroom_config_is_current == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Gateways that have refused their configuration file: {{ $value }}"
      - alert: AnteroomBudgetRunningOut
        expr: max by (tenant, key, period, unit) (anteroom_budget_used_ratio) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }}{{ with $labels.key }}/{{ . }}{{ end }} has used {{ $value | humanizePercentage }} of its {{ $labels.unit }} for the {{ $labels.period }}"
      - alert: AnteroomStoreDown
        expr: count(min_over_time(anteroom_store_up[1m]) == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Gateways that cannot use the store: {{ $value }}"
      - alert: AnteroomBatchLate
        expr: max(anteroom_batches_late) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Batches that would miss their window: {{ $value }}"
  - name: anteroom-controller
    rules:
      - record: anteroom:gpus_free
        expr: clamp_min(max(anteroom_gpus) - (sum(max by (namespace) (anteroom_gpus_held)) or vector(0)), 0)
      - alert: AnteroomHeadroomRunningOut
        expr: predict_linear(anteroom:gpus_free[1d], 2 * 86400) < 0 and anteroom:gpus_free offset 12h
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: At the last day's trend, no GPU is free in two days
      - alert: AnteroomDenialSpike
        expr: |
          sum(increase(anteroom_admission_decisions_total{result="denied"}[10m])) > 20
          unless
          sum(rate(anteroom_admission_decisions_total{result="denied"}[10m]))
            < 3 * sum(rate(anteroom_admission_decisions_total{result="denied"}[2h] offset 10m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} GPU pods were denied in 10 minutes"
      - alert: AnteroomScalingBlocked
        expr: max by (namespace, autoscaler, reason) (anteroom_autoscaler_limited) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.autoscaler }} needs more replicas than it may have: {{ $labels.reason }}"
      - alert: AnteroomAutoscalerInactive
        expr: max by (namespace, autoscaler, reason) (anteroom_autoscaler_active) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.autoscaler }} is not scaling: {{ $labels.reason }}"
      - alert: AnteroomGpuPodOomKilled
        expr: max by (namespace) (increase(anteroom_gpu_pod_oom_kills_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A GPU pod in {{ $labels.namespace }} was killed for memory"
      - alert: AnteroomInventoryStale
        expr: max(anteroom_inventory_stale) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A controller cannot reach the API server, or cannot watch something
      - alert: AnteroomPodsHeld
        expr: max by (namespace) (anteroom_held_pod_age_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "A GPU pod in {{ $labels.namespace }} has been held for over an hour"
      - alert: AnteroomBudgetNearlySpent
        expr: max by (namespace) (anteroom_month_spend) / min by (namespace) (anteroom_month_budget) >= 0.8 < 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }} has spent {{ $value | humanizePercentage }} of this month's GPU budget"
      - alert: AnteroomBudgetSpent
        expr: max by (namespace) (anteroom_month_spend) >= min by (namespace) (anteroom_month_budget)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }} has spent this month's GPU budget, and cannot grow"
      - alert: AnteroomTenantsShareNode
        expr: max(anteroom_tenant_breaches) > 0
        labels: {severity: critical}
        annotations:
          summary: "Nodes that several tenants have used with no reset between: {{ $value }}"
