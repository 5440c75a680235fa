# Mistral 7B under TGI, with one replica always warm. It needs the same Secret as vllm.yaml.
apiVersion: apps/v1
kind: Deployment
metadata: {name: mistral, namespace: team-a}
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: mistral}
  template:
    metadata:
      labels: {app: mistral, model-version: v0.3}
    spec:
      # After SIGTERM, TGI's launcher gives running streams 90 s. Lengthen the sleep for longer ones.
      terminationGracePeriodSeconds: 130
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: tgi
          image: ghcr.io/huggingface/text-generation-inference:3.3.6
          args:
            - --model-id=mistralai/Mistral-7B-Instruct-v0.3
            - --max-total-tokens=16384
            - --port=8000
            # The gateway paces requests, so TGI's default cap of 128 is raised out of its way.
            - --max-concurrent-requests=1024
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
          lifecycle: {preStop: {sleep: {seconds: 30}}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}]
---
apiVersion: anteroom.dev/v1alpha1
kind: InferenceAutoscaler
metadata: {name: mistral, namespace: team-a}
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: mistral}
  minReplicas: 1
  maxReplicas: 4
  targets: {utilization: 0.8}
  windows: {scaleDown: 10m}
