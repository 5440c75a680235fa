# An HPA scales, to the count that Anteroom recommends. Use it in place of vllm.yaml's autoscaler.
# An HPA ignores a difference of up to 10%, so a large pool may be a replica or more off that count.
# An adapter must serve the metric, such as prometheus-adapter with this among its `externalRules`:
#   seriesQuery: anteroom_autoscaler_recommended_replicas
#   resources: {overrides: {namespace: {resource: namespace}}}
#   metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
apiVersion: anteroom.dev/v1alpha1
kind: InferenceAutoscaler
metadata: {name: llama, namespace: team-a}
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: llama}
  minReplicas: 1
  maxReplicas: 240
  recommendOnly: true
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: llama, namespace: team-a}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: llama}
  minReplicas: 1
  maxReplicas: 240
  metrics:
    - type: External
      external:
        metric:
          name: anteroom_autoscaler_recommended_replicas
          selector: {matchLabels: {autoscaler: llama}}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleUp: {policies: [{type: Pods, value: 240, periodSeconds: 15}]}
    scaleDown: {stabilizationWindowSeconds: 0}
