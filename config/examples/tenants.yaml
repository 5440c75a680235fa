# Two teams on one pool. Replace each sha256 with what `anteroom key` prints.
listen: 127.0.0.1:8080
admin: {listen: 127.0.0.1:9090}
mode: enforce
classes:
  - {name: interactive, queue_timeout: 2s}
  - {name: standard, queue_timeout: 10s}
  - {name: batch, queue_timeout: 2m, min_share: 0.05, best_effort: true}
pools:
  - name: llama
    models: [llama-3.1-8b]
    backends: ["http://127.0.0.1:8000", "http://127.0.0.1:8001"]
    objectives: {ttft: 3s, inter_token: 50ms}
    max_queue: 1000
tenants:
  - name: acme
    weight: 2
    limits: {requests_per_minute: 600, tokens_per_minute: 200000, max_concurrency: 16}
    keys:
      - name: web
        sha256: "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
        class: interactive
        limits: {requests_per_minute: 60}
  - name: research
    class: batch
    keys:
      - name: evals
        sha256: "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"
        models: [llama-3.1-8b]
