# One of several gateways in Kubernetes, with its secrets in the environment.
listen: 0.0.0.0:8080
admin: {listen: 0.0.0.0:9090, token: {env: ADMIN_TOKEN}}
drain_delay: 5s
redis:
  url: redis://redis:6379
  password: {env: REDIS_PASSWORD}
  replicas: 3
pools:
  - name: llama
    models: [llama-3.1-8b]
    kubernetes: {namespace: team-a, selector: app=llama, port: 8000}
    objectives: {ttft: 3s, inter_token: 50ms}
  - name: embeddings
    dns: http://embeddings.team-a.svc:8000
    max_concurrency_per_backend: 32
tenants:
  - name: acme
    limits: {tokens_per_minute: 200000}
    keys: [{name: web, env: ACME_WEB_KEY}]
