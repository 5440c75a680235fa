# Chart values for the two examples beside this file. The keys are entries of a Secret:
#   kubectl -n anteroom create secret generic keys --from-literal web=KEY --from-literal jobs=KEY
gateway:
  keysSecret: keys
  config:
    pools:
      - name: llama
        models: [llama-3.1-8b]
        kubernetes: {namespace: team-a, selector: app=llama, port: 8000}
        objectives: {ttft: 3s, inter_token: 50ms}
      - name: mistral
        models: [mistralai/Mistral-7B-Instruct-v0.3]
        kubernetes: {namespace: team-a, selector: app=mistral, port: 8000}
        objectives: {ttft: 3s, inter_token: 50ms}
    tenants:
      - name: web
        class: interactive
        keys: [{name: web, file: web}]
      - name: jobs
        class: standard
        keys: [{name: jobs, file: jobs}]
autoscaler:
  namespaces: [team-a]
policy:
  mode: Audit
  maxGpusPerPod: 1
  requiredLabels: [{key: model-version}]
