# Llama 3.1 8B under vLLM, scaled from zero to as many GPUs as there are.
#   kubectl -n team-a create secret generic huggingface --from-literal token=TOKEN
apiVersion: apps/v1
kind: Deployment
metadata: {name: llama, namespace: team-a}
spec:
  # No `replicas`, or each apply would undo the autoscaler. With no surge, a rollout needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: llama}
  template:
    metadata:
      labels: {app: llama, model-version: v3.1}
    spec:
      terminationGracePeriodSeconds: 620
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args:
            - meta-llama/Llama-3.1-8B-Instruct
            - --served-model-name=llama-3.1-8b
            - --max-model-len=32768
            - --port=8000
            # Without this, SIGTERM aborts the streams that are running.
            - --shutdown-timeout=600
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: huggingface, key: token}}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # Gateways have stopped sending by the time that SIGTERM comes.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}]
---
apiVersion: anteroom.dev/v1alpha1
kind: InferenceAutoscaler
metadata: {name: llama, namespace: team-a}
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: llama}
  minReplicas: 0
  maxReplicas: 240
