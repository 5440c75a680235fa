# promtool test rules deploy/alerts.test.yaml
# Each alert has a case that fires beside one that must not.
rule_files: [chart/files/alerts.yaml]
tests:
  - name: objectives and shedding, which best-effort classes are left out of
    interval: 1m
    input_series:
      - {series: 'anteroom_class_best_effort{pool="p",class="batch"}', values: 1+0x20}
      - {series: 'anteroom_ttft_seconds_count{pool="p",class="late"}', values: 0+100x20}
      - {series: 'anteroom_ttft_misses_total{pool="p",class="late"}', values: 0+20x20}
      - {series: 'anteroom_ttft_seconds_count{pool="p",class="slow"}', values: 0+100x20}
      - {series: 'anteroom_ttft_misses_total{pool="p",class="slow"}', values: 0+4x20}
      - {series: 'anteroom_inter_token_seconds_count{pool="p",class="slow"}', values: 0+100x20}
      - {series: 'anteroom_inter_token_misses_total{pool="p",class="slow"}', values: 0+50x20}
      - {series: 'anteroom_ttft_seconds_count{pool="p",class="batch"}', values: 0+100x20}
      - {series: 'anteroom_ttft_misses_total{pool="p",class="batch"}', values: 0+100x20}
      - {series: 'anteroom_offered_requests_total{pool="p",class="late"}', values: 0+100x20}
      - {series: 'anteroom_refused_requests_total{pool="p",class="late"}', values: 0+25x20}
      - {series: 'anteroom_offered_requests_total{pool="p",class="slow"}', values: 0+100x20}
      - {series: 'anteroom_refused_requests_total{pool="p",class="slow"}', values: 0+1x20}
      - {series: 'anteroom_offered_requests_total{pool="p",class="batch"}', values: 0+100x20}
      - {series: 'anteroom_refused_requests_total{pool="p",class="batch"}', values: 0+90x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: AnteroomObjectiveMissed}
      - eval_time: 15m
        alertname: AnteroomObjectiveMissed
        exp_alerts:
          - exp_labels: {severity: critical, pool: p, class: late}
            exp_annotations: {summary: 20% of late streams on p miss an objective}
          - exp_labels: {severity: critical, pool: p, class: slow}
            exp_annotations: {summary: 50% of slow streams on p miss an objective}
      - eval_time: 15m
        alertname: AnteroomShedding
        exp_alerts:
          - exp_labels: {severity: warning, pool: p, class: late}
            exp_annotations: {summary: 25% of late requests to p are refused for lack of capacity}

  - name: budgets before they are used up, and the store and batches once their trouble lasts
    interval: 1m
    input_series:
      - {series: 'anteroom_budget_used_ratio{tenant="a",key="ci",period="day",unit="cost"}', values: 0.5+0x10 0.9+0x30}
      - {series: 'anteroom_budget_used_ratio{tenant="a",period="month",unit="tokens"}', values: 0.7+0x40}
      - {series: 'anteroom_store_up{instance="a"}', values: 1 0 1+0x10 0+0x30}
      - {series: anteroom_batches_late, values: 2+0x40}
    alert_rule_test:
      - {eval_time: 7m, alertname: AnteroomBudgetRunningOut}
      - {eval_time: 7m, alertname: AnteroomStoreDown}
      - {eval_time: 7m, alertname: AnteroomBatchLate}
      - eval_time: 35m
        alertname: AnteroomBudgetRunningOut
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, key: ci, period: day, unit: cost}
            exp_annotations: {summary: a/ci has used 90% of its cost for the day}
      - eval_time: 35m
        alertname: AnteroomStoreDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Gateways that cannot use the store: 1"}
      - eval_time: 35m
        alertname: AnteroomBatchLate
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Batches that would miss their window: 2"}

  - name: a gateway's own troubles, once they last
    interval: 1m
    input_series:
      - {series: 'anteroom_redis_fallback{instance="a"}', values: 0 1 0+0x8 1+0x10}
      - {series: 'anteroom_redis_fallback{instance="b"}', values: 0+0x20}
      - {series: 'anteroom_config_is_current{instance="a"}', values: 1+0x10 0+0x10}
      - {series: 'anteroom_requests_total{pool="p",outcome="no_backend"}', values: 0 5+0x9 10+5x10}
    alert_rule_test:
      - {eval_time: 7m, alertname: AnteroomRedisFallback}
      - {eval_time: 7m, alertname: AnteroomConfigurationRefused}
      - {eval_time: 4m, alertname: AnteroomNoBackend}
      - eval_time: 20m
        alertname: AnteroomRedisFallback
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Gateways doing without Redis: 1"}
      - eval_time: 20m
        alertname: AnteroomConfigurationRefused
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Gateways that have refused their configuration file: 1"}
      - eval_time: 20m
        alertname: AnteroomNoBackend
        exp_alerts:
          - exp_labels: {severity: critical, pool: p}
            exp_annotations: {summary: Requests to p find no backend}

  - name: GPUs that are steadily taken up, as two controllers report them
    interval: 5m
    input_series:
      - {series: 'anteroom_gpus{instance="a"}', values: 100+0x600}
      - {series: 'anteroom_gpus{instance="b"}', values: 100+0x600}
      - {series: 'anteroom_gpus_held{instance="a",namespace="x"}', values: 60+0x300 60+0.1x299}
      - {series: 'anteroom_gpus_held{instance="b",namespace="x"}', values: 60+0x300 60+0.1x299}
    alert_rule_test:
      - {eval_time: 24h, alertname: AnteroomHeadroomRunningOut}
      - eval_time: 46h
        alertname: AnteroomHeadroomRunningOut
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "At the last day's trend, no GPU is free in two days"}

  - name: a spike of denials over a steady rate
    interval: 1m
    input_series:
      - {series: 'anteroom_admission_decisions_total{result="denied"}', values: 0+5x200 1030+30x20}
    alert_rule_test:
      - {eval_time: 190m, alertname: AnteroomDenialSpike}
      - eval_time: 211m
        alertname: AnteroomDenialSpike
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 300 GPU pods were denied in 10 minutes}

  - name: autoscalers, pods and the inventory
    interval: 1m
    input_series:
      - {series: 'anteroom_autoscaler_limited{namespace="a",autoscaler="x",reason="FreeGpus"}', values: 1+0x20}
      - {series: 'anteroom_autoscaler_limited{namespace="a",autoscaler="y",reason="WithinLimits"}', values: 0+0x20}
      - {series: 'anteroom_autoscaler_active{namespace="a",autoscaler="x",reason="Signals"}', values: 1+0x20}
      - {series: 'anteroom_autoscaler_active{namespace="a",autoscaler="y",reason="NoSignals"}', values: 0+0x20}
      - {series: 'anteroom_gpu_pod_oom_kills_total{namespace="a"}', values: 0+0x10 1+0x10}
      - {series: 'anteroom_gpu_pod_oom_kills_total{namespace="b"}', values: 3+0x20}
      - {series: anteroom_inventory_stale, values: 0+0x10 1+0x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: AnteroomScalingBlocked}
      - {eval_time: 12m, alertname: AnteroomInventoryStale}
      - eval_time: 20m
        alertname: AnteroomScalingBlocked
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, autoscaler: x, reason: FreeGpus}
            exp_annotations: {summary: "a/x needs more replicas than it may have: FreeGpus"}
      - eval_time: 20m
        alertname: AnteroomAutoscalerInactive
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, autoscaler: "y", reason: NoSignals}
            exp_annotations: {summary: "a/y is not scaling: NoSignals"}
      - eval_time: 20m
        alertname: AnteroomGpuPodOomKilled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations: {summary: A GPU pod in a was killed for memory}
      - eval_time: 20m
        alertname: AnteroomInventoryStale
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A controller cannot reach the API server, or cannot watch something"}

  - name: held pods, budgets and tenants
    interval: 1m
    input_series:
      - {series: 'anteroom_held_pod_age_seconds{namespace="a"}', values: 3000+60x20}
      - {series: 'anteroom_held_pod_age_seconds{namespace="b"}', values: 0+0x20}
      - {series: 'anteroom_month_spend{namespace="a"}', values: 70+2x20}
      - {series: 'anteroom_month_budget{namespace="a"}', values: 100+0x20}
      - {series: 'anteroom_month_spend{namespace="b"}', values: 900+0x20}
      - {series: anteroom_tenant_breaches, values: 0+0x10 1+0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: AnteroomPodsHeld}
      - {eval_time: 4m, alertname: AnteroomBudgetNearlySpent}
      - {eval_time: 4m, alertname: AnteroomTenantsShareNode}
      - {eval_time: 10m, alertname: AnteroomBudgetSpent}
      - {eval_time: 20m, alertname: AnteroomBudgetNearlySpent}
      - eval_time: 10m
        alertname: AnteroomBudgetNearlySpent
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations: {summary: "a has spent 90% of this month's GPU budget"}
      - eval_time: 20m
        alertname: AnteroomBudgetSpent
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations: {summary: "a has spent this month's GPU budget, and cannot grow"}
      - eval_time: 20m
        alertname: AnteroomPodsHeld
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations: {summary: A GPU pod in a has been held for over an hour}
      - eval_time: 20m
        alertname: AnteroomTenantsShareNode
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Nodes that several tenants have used with no reset between: 1"}
  - interval: 1m
    input_series:
      - {series: 'anteroom_requests_total{pool="p",outcome="ok"}', values: 0+90x60}
      - {series: 'anteroom_requests_total{pool="p",outcome="backend_error"}', values: 0+10x60}
      - {series: 'anteroom_requests_total{pool="q",outcome="backend_rejected"}', values: 0+10x60}
      - {series: 'anteroom_tokens_total{pool="p"}', values: 0+100x60}
      - {series: 'anteroom_recomputed_tokens_total{pool="p"}', values: 0+75x60}
      - {series: 'anteroom_tokens_total{pool="q"}', values: 0+100x60}
      - {series: 'anteroom_recomputed_tokens_total{pool="q"}', values: 0+20x60}
      - {series: anteroom_access_log_dropped_lines_total, values: 0+0x60}
      - {series: anteroom_log_dropped_lines_total, values: 0+0x30 1+1x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: AnteroomWorkRecomputed}
      - {eval_time: 20m, alertname: AnteroomLogLinesLost}
      - eval_time: 20m
        alertname: AnteroomBackendsFailing
        exp_alerts:
          - exp_labels: {severity: critical, pool: p}
            exp_annotations: {summary: Backends fail 10% of the requests to p}
      - eval_time: 50m
        alertname: AnteroomWorkRecomputed
        exp_alerts:
          - exp_labels: {severity: warning, pool: p}
            exp_annotations: {summary: "p computes 75% of its tokens again, after cuts"}
      - eval_time: 50m
        alertname: AnteroomLogLinesLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Log lines are being dropped}
