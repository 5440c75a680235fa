# KEDA scales, to the count that Anteroom recommends. Use it in place of vllm.yaml's autoscaler, and
# copy the Secret `anteroom-admin` into team-a.
apiVersion: anteroom.dev/v1alpha1
kind: InferenceAutoscaler
metadata: {name: llama, namespace: team-a}
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: llama}
  minReplicas: 0
  maxReplicas: 240
  recommendOnly: true
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: anteroom, namespace: team-a}
spec:
  secretTargetRef: [{parameter: token, name: anteroom-admin, key: token}]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: llama, namespace: team-a}
spec:
  scaleTargetRef: {name: llama}
  maxReplicaCount: 240
  pollingInterval: 2
  # No further delay: Anteroom's scale-down window has already passed.
  cooldownPeriod: 0
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {policies: [{type: Pods, value: 240, periodSeconds: 15}]}
        scaleDown: {stabilizationWindowSeconds: 0}
  triggers:
    - type: metrics-api
      authenticationRef: {name: anteroom}
      metadata:
        url: http://anteroom-controller-admin.anteroom:9090/autoscalers/team-a/llama
        valueLocation: recommendedReplicas
        targetValue: "1"
        authMode: bearer
