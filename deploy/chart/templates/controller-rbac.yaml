{{- define "anteroom.rules.cluster" }}
- {apiGroups: [''], resources: [nodes, pods], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
- {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list, watch]}
# To release held pods, to set deletion costs, and to have a pod replaced that cannot use the node that it was sent to.
- {apiGroups: [''], resources: [pods], verbs: [patch, delete]}
- {apiGroups: [anteroom.dev], resources: [gpupolicies, inferenceautoscalers], verbs: [list, watch]}
- {apiGroups: [anteroom.dev], resources: [gpupolicies/status, inferenceautoscalers/status], verbs: [patch]}
- {apiGroups: [''], resources: [events], verbs: [create]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [{{ .Release.Name }}]
  verbs: [get, update]
{{- if or .Values.webhook.tenantIsolation (.Values.policy | default dict).tenantIsolation }}
- {apiGroups: [''], resources: [nodes], verbs: [patch]}
{{- end }}
{{- end }}

{{- define "anteroom.rules.own" }}
# Kubernetes cannot limit `create` by name.
- {apiGroups: [''], resources: [configmaps, secrets], verbs: [create]}
- {apiGroups: [''], resources: [configmaps], resourceNames: [anteroom-reservations, anteroom-spend], verbs: [get, update]}
- {apiGroups: [''], resources: [secrets], resourceNames: [anteroom-webhook-tls], verbs: [get, update]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [anteroom-autoscaler], verbs: [get, update]}
{{- end }}

{{- define "anteroom.rules.scaling" }}
{{- $known := list (dict "apiGroup" "apps" "resource" "deployments") (dict "apiGroup" "apps" "resource" "statefulsets") (dict "apiGroup" "leaderworkerset.x-k8s.io" "resource" "leaderworkersets") }}
{{- range concat $known .Values.autoscaler.extraTargets }}
- {apiGroups: [{{ quote .apiGroup }}], resources: [{{ .resource }}], verbs: [get]}
- {apiGroups: [{{ quote .apiGroup }}], resources: [{{ .resource }}/scale], verbs: [get, patch]}
{{- end }}
# For dry runs. The policy in dry-run-only.yaml refuses any other use.
- {apiGroups: [''], resources: [pods], verbs: [create]}
- {apiGroups: [''], resources: [resourcequotas], verbs: [list, watch]}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
{{- with .Values.autoscaler.tokenSecretNames }}
- {apiGroups: [''], resources: [secrets], resourceNames: {{ toJson . }}, verbs: [get]}
{{- end }}
{{- end }}

{{- if .Values.controller.enabled }}
{{ include "anteroom.grant" (list $ "controller" "" "" (include "anteroom.rules.cluster" $)) }}
{{ include "anteroom.grant" (list $ "controller" "" .Release.Namespace (include "anteroom.rules.own" $)) }}
{{- range .Values.autoscaler.namespaces | default (list "") }}
{{ include "anteroom.grant" (list $ "controller" "-scaling" . (include "anteroom.rules.scaling" $)) }}
{{- end }}
{{- end }}
