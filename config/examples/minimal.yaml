# One vLLM, no keys. Models are learned from the backend, and the pace from its speed.
anonymous: true
pools:
  - name: llama
    backends: ["http://127.0.0.1:8000"]
