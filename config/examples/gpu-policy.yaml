# Two rules are enforced. The rest start in Warn: kubectl shows what they would refuse or patch.
apiVersion: anteroom.dev/v1alpha1
kind: GpuPolicy
metadata: {name: default}
spec:
  mode: Warn
  ruleModes: {requiredLabels: Enforce, gpusPerPod: Enforce}
  requiredLabels: [{key: model-version, allowed: [v0.3, v1.3.2, v3.1]}]
  maxGpusPerPod: 1
  maxGpusPerPodByOwner: {Job: 8}
  clusterGpuCap: 64
  vramFit: true
  sharedMemoryThreshold: 0.85
  budget: {pricePerGpuHour: 2.5, overrideGroups: [platform]}
  batch:
    priorityClasses: [batch]
    minFreeGpus: 4
    blockedWindows: [{days: [Mon, Tue, Wed, Thu, Fri], start: "09:00", end: "18:00", timeZone: Europe/Berlin}]
  mutations: {modelVersionFromImage: true, defaultMemoryLimit: 32Gi}
  models:
    meta-llama/Llama-3.1-8B-Instruct:
      aliases: [llama-3.1-8b]
      parameters: 8.03
      layers: 32
      heads: 32
      kvHeads: 8
      hiddenSize: 4096
      vocabulary: 128256
      contextLength: 131072
  namespaces:
    team-a: {gpuQuota: 4, rolloutGpus: 2, maxGpusPerPod: 2, monthlyBudget: 5000}
