# yaml-language-server: $schema=../gateway.schema.json
# Usage and cost, budgets, issued keys, single sign-on and the Batch API.
store: {path: anteroom.db}
admin:
  token: {env: ANTEROOM_ADMIN_TOKEN}
jwt: {issuer: "https://sso.example", audience: anteroom, tenant_claim: groups}

pools:
  - name: llama
    models: [llama-70b]
    backends: ["http://127.0.0.1:8000"]
    objectives: {ttft: 3s, inter_token: 50ms}
models:
  - name: company-chat
    targets: [{model: llama-70b}]
    price: {input: 0.20, cached_input: 0.02, output: 0.60}

# Their keys come from `anteroom keys create`, and their people sign on.
tenants:
  - name: support
    class: interactive
    budgets: [{period: month, cost: 500}]
  - name: research
    budgets: [{period: month, tokens: 2000000000}, {period: day, cost: 50}]
