{{/* CEL: whether the pod spec at this path may ask for a GPU. Takes the path and a pattern of resource names. */}}
{{- define "anteroom.asksFor" -}}
{{- $spec := first . -}}
{{ $spec }}.?resourceClaims.orValue([]).size() > 0 || ({{ $spec }}.?containers.orValue([]) + {{ $spec }}.?initContainers.orValue([])).exists(c,
c.?env.orValue([]).exists(v, v.?name.orValue('') == 'NVIDIA_VISIBLE_DEVICES' && !(v.?value.orValue('?') in ['void', 'none'])) ||
[c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(all, all.exists(name, string(name).matches(r'{{ last . }}') && string(all[name]) != '0')))
{{- end }}

{{/* CEL: the same for a pod or a workload of a built-in kind. */}}
{{- define "anteroom.objectAsksFor" -}}
{{- $specs := list "object.spec" "object.spec.?template.?spec" "object.spec.?jobTemplate.?spec.?template.?spec" }}
{{- range $index, $spec := $specs }}{{ if $index }} || {{ end }}{{ include "anteroom.asksFor" (list $spec $) }}{{ end }}
{{- end }}

{{/* Takes $, the path, the name, the failure policy and the CEL conditions. */}}
{{- define "anteroom.webhook" }}
{{- $ := first . }}
  - name: {{ index . 2 }}.anteroom.dev
    admissionReviewVersions: [v1]
    failurePolicy: {{ index . 3 }}
    # The controller fills in caBundle.
    clientConfig:
      service:
        namespace: {{ $.Release.Namespace }}
        name: {{ $.Release.Name }}-webhook
        port: {{ $.Values.webhook.servicePort }}
        path: {{ index . 1 }}
    # The controller's namespace is exempt, or `failurePolicy: Fail` would block its own restart.
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ concat (list $.Release.Namespace "kube-system") $.Values.webhook.exemptNamespaces | uniq | toJson }}
    {{- with last . }}
    matchConditions:
      {{- range $name, $expression := . }}
      - name: {{ $name }}
        expression: {{ $expression | replace "\n" " " | quote }}
      {{- end }}
    {{- end }}
    {{- if eq (index . 1) "/mutate" }}
    sideEffects: None
    reinvocationPolicy: IfNeeded
    {{- else }}
    sideEffects: NoneOnDryRun
    {{- end }}
{{- end }}

{{- define "anteroom.webhookMetadata" }}
metadata:
  name: {{ .Release.Name }}
  # Without this AKS edits `namespaceSelector`, and Helm 4's next upgrade conflicts with it.
  annotations: {admissions.enforcer/disabled: "true"}
{{- end }}

{{- if .Values.controller.enabled }}
{{- $names := list `nvidia\.com/gpu(\.shared)?` `nvidia\.com/mig-.*` `amd\.com/(gpu|.px_nps.)` `gpu\.intel\.com/(i915|xe)` `deviceclass\.resource\.kubernetes\.io/.*` }}
{{- range concat .Values.webhook.gpuResources (dig "inventory" "resources" dict (.Values.policy | default dict) | keys | sortAlpha) }}
{{- $names = append $names (regexQuoteMeta .) }}
{{- end }}
{{- $gpus := include "anteroom.objectAsksFor" (printf "^(%s)$" (join "|" $names)) }}
{{- $others := printf "!(%s)" $gpus }}
{{- $changed := `oldObject == null || !has(object.metadata.deletionTimestamp) && ((request.kind.kind == 'Pod'
? object.metadata.?labels != oldObject.metadata.?labels || object.spec.?schedulingGates != oldObject.spec.?schedulingGates
: object.spec != oldObject.spec) || object.metadata.?annotations[?'anteroom.dev/budget-override'] != oldObject.metadata.?annotations[?'anteroom.dev/budget-override'])` }}
{{- $newPods := `[{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]` }}
{{- $builtIn := list (list "" "pods") (list "apps" "deployments" "statefulsets" "daemonsets") (list "batch" "jobs" "cronjobs") }}
{{- $builtInRules := list }}
{{- range $builtIn }}
{{- $builtInRules = append $builtInRules (dict "apiGroups" (list (first .)) "apiVersions" (list "v1") "resources" (rest .) "operations" (list "CREATE" "UPDATE")) }}
{{- end }}
# `failurePolicy` applies only to what asks for a GPU. Everything else goes to `others`, which an outage never blocks.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{- include "anteroom.webhookMetadata" $ }}
webhooks:
{{- include "anteroom.webhook" (list $ "/mutate" "gpus" .Values.webhook.failurePolicy (dict "asks-for-gpus" $gpus)) }}
    rules: {{ $newPods }}
{{- include "anteroom.webhook" (list $ "/mutate" "others" "Ignore" (dict "asks-for-no-gpus" $others)) }}
    timeoutSeconds: 3
    rules: {{ $newPods }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{- include "anteroom.webhookMetadata" $ }}
webhooks:
{{- include "anteroom.webhook" (list $ "/validate" "gpus" .Values.webhook.failurePolicy (dict "asks-for-gpus" $gpus "is-new-or-changed" $changed)) }}
    rules: {{ toJson $builtInRules }}
{{- /* A DeviceClass, or a policy outside this chart, can make any extended resource a GPU. */}}
{{- include "anteroom.webhook" (list $ "/validate" "others" "Ignore" (dict "asks-for-no-gpus" $others "asks-for-devices" (include "anteroom.objectAsksFor" "/") "is-new-or-changed" $changed)) }}
    rules: {{ toJson $builtInRules }}
{{- $debugging := "object.spec.?ephemeralContainers.orValue([]).exists(c, has(c.envFrom) || c.?env.orValue([]).exists(v, v.name == 'NVIDIA_VISIBLE_DEVICES'))" }}
{{- include "anteroom.webhook" (list $ "/validate" "ephemeral" .Values.webhook.failurePolicy (dict "may-see-gpus" $debugging)) }}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}]
{{- with .Values.webhook.workloads }}
{{- include "anteroom.webhook" (list $ "/validate" "workloads" "Ignore" dict) }}
    rules:
      {{- range . }}
      - {apiGroups: [{{ quote .apiGroup }}], apiVersions: ["*"], resources: [{{ quote .resource }}], operations: [CREATE, UPDATE]}
      {{- end }}
{{- end }}
{{- end }}
