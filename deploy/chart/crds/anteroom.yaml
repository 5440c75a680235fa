apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupolicies.anteroom.dev
spec:
  group: anteroom.dev
  names:
    kind: GpuPolicy
    plural: gpupolicies
    singular: gpupolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .status.conditions[?(@.type=="Valid")].status
      name: Valid
      type: string
    - jsonPath: .status.conditions[?(@.type=="Valid")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Rules for GPU pods.
        properties:
          spec:
            description: Which pods may have a GPU, and which kind. Every rule is off until it is set.
            properties:
              allowedDeviceClasses:
                description: >-
                  The DRA device classes that namespaces may use, unless they have a list of
                  their own.
                items:
                  type: string
                nullable: true
                type: array
              allowedPriorityClasses:
                description: >-
                  The priority classes for namespaces with no list of their own. `""` stands for
                  no class.
                items:
                  type: string
                nullable: true
                type: array
              batch:
                description: When batch pods must wait.
                nullable: true
                properties:
                  blockedWindows:
                    description: Times at which no batch pod starts.
                    items:
                      properties:
                        days:
                          description: The days on which it starts, such as `[Mon, Tue]`; all if omitted.
                          items:
                            type: string
                          nullable: true
                          type: array
                        end:
                          description: The time at which it ends; on the next day if it is not after `start`.
                          type: string
                        start:
                          description: A time such as `"09:00"`.
                          type: string
                        timeZone:
                          description: An IANA name such as `Europe/Berlin`.
                          type: string
                      required:
                      - end
                      - start
                      - timeZone
                      type: object
                    type: array
                  minFreeGpus:
                    description: Batch pods must leave this many GPUs free.
                    nullable: true
                    type: number
                  priorityClasses:
                    description: The priority classes that count as batch.
                    items:
                      type: string
                    type: array
                required:
                - priorityClasses
                type: object
              budget:
                description: What GPUs cost, for `monthlyBudget`.
                properties:
                  overrideGroups:
                    description: >-
                      Groups whose `anteroom.dev/budget-override` annotation is honoured, on a
                      workload or a bare pod.
                    items:
                      type: string
                    type: array
                  pricePerGpuHour:
                    description: The price of one physical GPU for an hour.
                    nullable: true
                    type: number
                  prices:
                    additionalProperties:
                      type: number
                    description: Other prices, by the node's GPU product.
                    type: object
                type: object
              clusterGpuCap:
                description: The most GPUs for all pods together.
                nullable: true
                type: number
              exemptNamespaces:
                description: >-
                  Namespaces that are neither judged nor patched, beside `kube-system` and the
                  controller's.
                items:
                  type: string
                type: array
              failClosed:
                description: >-
                  Refuses or holds GPU pods that cannot be judged, on an internal error or a
                  stale inventory.
                type: boolean
              inventory:
                description: How GPUs are recognised and measured.
                properties:
                  dcgm:
                    description: DCGM exporters, for the memory really in use on shared GPUs.
                    nullable: true
                    properties:
                      namespace:
                        description: The exporter pods' namespace.
                        type: string
                      port:
                        description: Their port; 9400 if omitted.
                        maximum: 65535.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      selector:
                        description: Their labels, as `app=nvidia-dcgm-exporter`.
                        type: string
                    required:
                    - namespace
                    - selector
                    type: object
                  deviceClasses:
                    description: Further DRA device classes and drivers that are GPUs.
                    items:
                      type: string
                    type: array
                  memoryLabel:
                    description: >-
                      A node label with each GPU's memory in MiB, where Feature Discovery does not
                      run.
                    nullable: true
                    type: string
                  productLabel:
                    description: A node label with the GPU's product name, where Feature Discovery does not run.
                    nullable: true
                    type: string
                  resources:
                    additionalProperties:
                      type: number
                    description: Further resource names that are GPUs, each with the physical GPUs in one unit.
                    type: object
                type: object
              maxGpusPerPod:
                description: The most GPUs for one pod.
                nullable: true
                type: number
              maxGpusPerPodByOwner:
                additionalProperties:
                  type: number
                description: "Exceptions to `maxGpusPerPod` by the kind of the pod's owner, such as `{Job: 8}`."
                type: object
              maxReplicasPerModel:
                description: The most pods of one model in a namespace.
                minimum: 0.0
                nullable: true
                type: integer
              mode:
                description: "`Audit` records, `Warn` also tells kubectl, and `Enforce` refuses and patches."
                enum:
                - Audit
                - Warn
                - Enforce
                type: string
              models:
                additionalProperties:
                  properties:
                    aliases:
                      description: Other names for it, such as a path or a label's value.
                      items:
                        type: string
                      type: array
                    configJson:
                      description: The text of its `config.json`. The fields below are read from it unless given.
                      nullable: true
                      type: string
                    contextLength:
                      description: The context that it is served with unless a pod says otherwise.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    fullAttentionEvery:
                      description: "With a window: one layer in this many attends to everything."
                      minimum: 0.0
                      nullable: true
                      type: integer
                    headSize:
                      description: The size of a head; `hiddenSize` over `heads` if omitted.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    heads:
                      description: Attention heads.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    hiddenSize:
                      description: The width of the model.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    kvHeads:
                      description: Key and value heads; `heads` if omitted.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    latentSize:
                      description: "For latent attention (MLA): `kv_lora_rank` plus `qk_rope_head_dim`."
                      minimum: 0.0
                      nullable: true
                      type: integer
                    layers:
                      description: Transformer layers.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    maxInstancesPerGpu:
                      description: The most of its instances on one shared GPU.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    minHeadroom:
                      description: Memory that must stay free on a shared GPU that runs it.
                      nullable: true
                      x-kubernetes-int-or-string: true
                    parameters:
                      description: In billions, with all experts and any vision tower.
                      nullable: true
                      type: number
                    slidingWindow:
                      description: The window of its sliding-window layers.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    tiedEmbeddings:
                      description: Whether the output head shares the embeddings.
                      nullable: true
                      type: boolean
                    vocabulary:
                      description: >-
                        The size of its vocabulary. Embeddings stay at 16 bits when the rest is
                        quantised.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    weightBits:
                      description: The bits of its stored weights; 16 if omitted.
                      minimum: 0.0
                      nullable: true
                      type: integer
                  type: object
                description: The catalogue, by the name that a pod's arguments or `model` label give.
                type: object
              mutations:
                description: Changes made to new pods.
                properties:
                  defaultMemoryLimit:
                    description: The memory limit for GPU containers that have none, such as `32Gi`.
                    nullable: true
                    x-kubernetes-int-or-string: true
                  keepOffGpuNodes:
                    description: Keeps pods that ask for no GPU off GPU nodes.
                    type: boolean
                  migRightSizingPercent:
                    description: >-
                      The percentage of workloads whose whole GPU is replaced by the smallest MIG
                      slice that fits.
                    minimum: 0.0
                    nullable: true
                    type: integer
                  modelVersionFromImage:
                    description: Sets a missing `model-version` label from the image's tag.
                    type: boolean
                  placement:
                    description: Sends GPU pods to their class of node.
                    nullable: true
                    properties:
                      classLabel:
                        description: The label that names the class, on pods and on nodes.
                        type: string
                      defaultClass:
                        description: The class of a pod that names none; any node if omitted.
                        nullable: true
                        type: string
                      taints:
                        description: The keys of the taints on GPU nodes, which GPU pods are made to tolerate.
                        items:
                          type: string
                        type: array
                    type: object
                type: object
              namespaces:
                additionalProperties:
                  properties:
                    allowedDeviceClasses:
                      description: Overrides the policy's `allowedDeviceClasses`.
                      items:
                        type: string
                      nullable: true
                      type: array
                    allowedPriorityClasses:
                      description: Overrides the policy's `allowedPriorityClasses`.
                      items:
                        type: string
                      nullable: true
                      type: array
                    gpuQuota:
                      description: The most GPUs for its pods together.
                      nullable: true
                      type: number
                    maxGpusPerPod:
                      description: Overrides the policy's `maxGpusPerPod`.
                      nullable: true
                      type: number
                    maxReplicasPerModel:
                      description: Overrides the policy's `maxReplicasPerModel`.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    mode:
                      description: Overrides the policy's `mode`.
                      enum:
                      - Audit
                      - Warn
                      - Enforce
                      - null
                      nullable: true
                      type: string
                    monthlyBudget:
                      description: What it may spend in a calendar month (UTC), in the unit of the prices.
                      nullable: true
                      type: number
                    reservedHeadroom:
                      description: Memory on every shared GPU that other tenants must leave for it.
                      nullable: true
                      x-kubernetes-int-or-string: true
                    rolloutGpus:
                      description: >-
                        GPUs lent beyond `gpuQuota` and `maxReplicasPerModel` while old and new pods
                        run side by side.
                      nullable: true
                      type: number
                    tenant:
                      description: The tenant that it belongs to; its own name if omitted.
                      nullable: true
                      type: string
                  type: object
                description: Settings for individual namespaces, by name.
                type: object
              requiredLabels:
                description: Labels that GPU pods must carry.
                items:
                  properties:
                    allowed:
                      description: Its permitted values; any if omitted.
                      items:
                        type: string
                      nullable: true
                      type: array
                    key:
                      description: The label.
                      type: string
                  required:
                  - key
                  type: object
                type: array
              ruleModes:
                additionalProperties:
                  description: Ordered from the mildest to the strictest.
                  enum:
                  - Audit
                  - Warn
                  - Enforce
                  type: string
                description: Overrides `mode` for individual rules and mutations, by name.
                type: object
              scarcityThreshold:
                description: >-
                  Once this fraction of all GPUs is in use, a model that fits a MIG slice gets no
                  whole GPU.
                nullable: true
                type: number
              sharedMemoryThreshold:
                description: >-
                  The fraction of a shared GPU's memory that its pods may take together, such as
                  0.85.
                nullable: true
                type: number
              tenantIsolation:
                description: >-
                  Keeps a tenant off a node that another used last, until the node is marked as
                  reset.
                type: boolean
              vramFit:
                description: Refuses a model that fits no node, and steers it to those that it fits.
                type: boolean
              whenFull:
                description: "`Hold` queues a workload's pod that lacks only room, and `Refuse` denies it."
                enum:
                - Hold
                - Refuse
                type: string
            type: object
          status:
            nullable: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
        title: GpuPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceautoscalers.anteroom.dev
spec:
  group: anteroom.dev
  names:
    kind: InferenceAutoscaler
    plural: inferenceautoscalers
    shortNames:
    - ias
    singular: inferenceautoscaler
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.targetRef.name
      name: Target
      type: string
    - jsonPath: .spec.minReplicas
      name: Min
      type: integer
    - jsonPath: .spec.maxReplicas
      name: Max
      type: integer
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .status.recommendedReplicas
      name: Recommended
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Active")].reason
      name: State
      type: string
    - jsonPath: .status.conditions[?(@.type=="Limited")].reason
      name: Limit
      type: string
    - jsonPath: .status.decisions[0].reason
      name: Last-Decision
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Scales a model server.
        properties:
          spec:
            description: >-
              How many replicas of a model server should run, given the load and the GPUs
              that exist.
            properties:
              gateways:
                description: >-
                  Where signals are read; the gateways that were installed with the controller if
                  omitted.
                nullable: true
                properties:
                  namespace:
                    description: Those pods' namespace; this one if omitted.
                    nullable: true
                    type: string
                  port:
                    description: Their admin port; 9090 if omitted.
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  selector:
                    description: Or the labels of the gateways' pods, as `app=anteroom`.
                    nullable: true
                    type: string
                  tokenSecretRef:
                    description: The Secret in this namespace that holds the gateways' admin token.
                    nullable: true
                    properties:
                      key:
                        description: The entry with the token.
                        type: string
                      name:
                        description: The Secret's name.
                        type: string
                    required:
                    - name
                    type: object
                  urls:
                    description: >-
                      Each gateway's own admin port, such as `http://10.0.0.7:9090`; not a load
                      balancer.
                    items:
                      type: string
                    nullable: true
                    type: array
                type: object
              maxPendingPods:
                description: >-
                  Pods that it may ask for beyond the GPUs that exist, for a node autoscaler to
                  see.
                minimum: 0.0
                type: integer
              maxReplicas:
                description: The most replicas.
                minimum: 0.0
                type: integer
              minReplicas:
                description: The fewest replicas. With 0, a request wakes the pool.
                minimum: 0.0
                type: integer
              pool:
                description: The gateways' pool that its pods serve; the target's name if omitted.
                nullable: true
                type: string
              recommendOnly:
                description: Reports the replica count in the status, and does not scale.
                type: boolean
              replicasPerGpu:
                description: The most replicas to put on one shared GPU or MIG instance.
                minimum: 1.0
                type: integer
              targetRef:
                description: "What to scale: anything in this namespace that has a scale subresource."
                properties:
                  apiVersion:
                    description: Such as `apps/v1`.
                    type: string
                  kind:
                    description: Such as `Deployment`.
                    type: string
                  name:
                    description: Its name.
                    type: string
                required:
                - apiVersion
                - kind
                - name
                type: object
              targets:
                description: The load and latency that the pool is sized for.
                properties:
                  queueDepth:
                    description: >-
                      The most waiting requests for each replica. If omitted, a flat queue may be of
                      any depth.
                    nullable: true
                    type: number
                  ttft:
                    description: >-
                      The 95th percentile of the time to a first token; the pool's objective if
                      omitted.
                    nullable: true
                    type: string
                  utilization:
                    description: The fraction of its capacity that the pool is sized to use.
                    type: number
                type: object
              windows:
                description: How long a change in load must last before it is acted on.
                properties:
                  scaleDown:
                    description: |-
                      How long a replica must have been unneeded to be removed. If omitted, three times a pod's
                      start-up, from 2 to 15 minutes.
                    nullable: true
                    type: string
                  surge:
                    description: How long a surge must last to be scaled for, from 2s to 1m.
                    type: string
                type: object
            required:
            - maxReplicas
            - minReplicas
            - targetRef
            type: object
          status:
            nullable: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
        title: InferenceAutoscaler
        type: object
    served: true
    storage: true
    subresources:
      status: {}

