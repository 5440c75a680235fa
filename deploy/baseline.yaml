# What Kubernetes can enforce with no webhook, and so also while the webhook is down. It covers the
# namespace team-a: copy its parts for others.
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
  labels: {anteroom.dev/baseline: enforce}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpus, namespace: team-a}
spec:
  # An extended resource can be limited only by its requests.
  hard: {requests.nvidia.com/gpu: "4"}
---
apiVersion: v1
kind: LimitRange
metadata: {name: gpus, namespace: team-a}
spec:
  limits:
    # A GPU `max` here would become the default of every container, sidecars too.
    - type: Container
      defaultRequest: {cpu: 100m, memory: 256Mi}
      max: {memory: 256Gi}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: inference-production}
value: 100000
description: Serves users, and takes GPUs from batch work.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: inference-batch}
value: -100
preemptionPolicy: Never
description: Runs on GPUs that nothing else wants.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: anteroom-baseline}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    # Whole NVIDIA GPUs. Init containers are added to the rest, which can only count too many.
    - name: gpus
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([]))
        .map(c, quantity(c.?resources.?limits[?'nvidia.com/gpu'].orValue('0')).asInteger()).sum()
  validations:
    - expression: variables.gpus <= 2
      messageExpression: "'it asks for ' + string(variables.gpus) + ' GPUs; ask for 2 or fewer'"
    - expression: variables.gpus == 0 || object.metadata.?labels[?'model-version'].hasValue()
      message: a GPU pod needs the label model-version
    - expression: >-
        variables.gpus == 0 ||
        object.spec.?priorityClassName.orValue('') in ['', 'inference-production', 'inference-batch']
      message: a GPU pod's priority class must be none, inference-production or inference-batch
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: anteroom-baseline}
spec:
  policyName: anteroom-baseline
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {anteroom.dev/baseline: enforce}
