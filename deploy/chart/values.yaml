# No image is published: build deploy/Dockerfile and name it here.
image:
  repository: anteroom
  # The chart's version if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Every port listens here. `::` takes IPv4 and IPv6; nodes booted with `ipv6.disable=1` need 0.0.0.0.
listenAddress: "::"

admin:
  # Health, metrics and the dashboard, on both gateway and controller.
  port: 9090
  # A Secret with the admin token under `token`. If empty, one is generated, and kept on upgrades.
  existingSecret: ""

gateway:
  enabled: true
  # More than one needs `redis`, or each keeps limits and pacing to itself.
  replicas: 1
  port: 8080
  serviceType: ClusterIP
  # A Secret whose entries keys can name, as in `file: acme-web`. If empty, one is generated with
  # the entry `default`.
  keysSecret: ""
  # As in a container, for the `OTEL_` variables and for secrets that the configuration names with `env:`.
  env: []
  # New requests are still served for the delay, and running ones may go on for the timeout.
  drainDelaySeconds: 5
  drainTimeoutSeconds: 600
  # The gateway's configuration file. The chart sets `listen`, `admin.listen`, `admin.token`, `drain_*`, `redis` and `store`.
  config:
    pools:
      - name: default
        kubernetes: {selector: anteroom.dev/pool=default, port: 8000}
    tenants:
      - name: default
        keys: [{name: default, file: default}]
  # Memory covers the default `http.max_buffered_bytes` of 1 GiB and 10,000 streams.
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

redis:
  # Such as redis://redis.cache:6379. For Sentinel or Cluster, set `gateway.config.redis`.
  url: ""
  # A Secret with its password under `password`.
  passwordSecret: ""

# Usage, budgets, issued keys and the Batch API need one of these.
store:
  # For any number of gateways: a Secret with a postgres:// URL under `url`.
  urlSecret: ""
  # For one gateway: SQLite on a volume, which must not be NFS. The gateway is then stopped before its
  # successor starts, and `helm uninstall` leaves the claim.
  volume:
    enabled: false
    size: 50Gi
    # The cluster's default if empty.
    storageClassName: ""
    # A claim of your own, in place of a new one.
    existingClaim: ""
    # The group that may write to it. On OpenShift, which assigns one, set this to null.
    fsGroup: 65532

controller:
  enabled: true
  # Runs a Job that lets held pods go once the controller is uninstalled or disabled. Turn it off in
  # a release that never had the controller.
  releasePods: true
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

webhook:
  # Ignore admits GPU pods while no controller answers. Fail refuses them.
  failurePolicy: Ignore
  port: 8443
  servicePort: 443
  # Never sent to the webhook, beside kube-system and the release's own namespace.
  exemptNamespaces: []
  # Further resource names to which `failurePolicy` applies, such as a DeviceClass's
  # `extendedResourceName`. Those in `policy.inventory.resources` are implied.
  gpuResources: []
  # Other projects' kinds whose pod templates are judged at `apply`. Their pods always are.
  workloads:
    - {apiGroup: leaderworkerset.x-k8s.io, resource: leaderworkersets}
    - {apiGroup: jobset.x-k8s.io, resource: jobsets}
    - {apiGroup: serving.kserve.io, resource: inferenceservices}
    - {apiGroup: ray.io, resource: rayclusters}
    - {apiGroup: ray.io, resource: rayjobs}
    - {apiGroup: ray.io, resource: rayservices}
  # Lets the controller label nodes, which a policy with `tenantIsolation` needs. It is implied
  # by that setting in `policy`.
  tenantIsolation: false

# The spec of the GpuPolicy `default`. Set it to null to manage policies yourself.
policy:
  mode: Audit

autoscaler:
  # The only namespaces in which it may scale; all if empty.
  namespaces: []
  # Kinds that it may scale beside Deployments, StatefulSets and LeaderWorkerSets, as {apiGroup, resource}.
  extraTargets: []
  # The only Secrets that a `tokenSecretRef` can name.
  tokenSecretNames: []
  # The only networks, as CIDRs, in which an autoscaler's `gateways` may be; any but loopback if empty.
  gatewayNetworks: []

serviceMonitor:
  enabled: false
  labels: {}

# The alerts of files/alerts.yaml, for the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap with files/grafana.json, for Grafana's dashboard sidecar.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
