{{- define "anteroom.webhook" }}
{{- $ := first . }}
metadata: {name: {{ $.Release.Name }}}
webhooks:
  - name: gpus.anteroom.dev
    admissionReviewVersions: [v1]
    failurePolicy: {{ $.Values.webhook.failurePolicy }}
    # The controller fills in caBundle.
    clientConfig:
      service:
        namespace: {{ $.Release.Namespace }}
        name: {{ $.Release.Name }}-webhook
        port: {{ $.Values.webhook.servicePort }}
        path: {{ last . }}
    # The controller's namespace is exempt, or `failurePolicy: Fail` would block its own restart.
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ concat (list $.Release.Namespace "kube-system") $.Values.webhook.exemptNamespaces | uniq | toJson }}
{{- end }}

{{- if .Values.controller.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{- include "anteroom.webhook" (list $ "/mutate") }}
    sideEffects: None
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{- include "anteroom.webhook" (list $ "/validate") }}
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
{{- end }}
