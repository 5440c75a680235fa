{{- $wanted := dict }}
{{- if not .Values.admin.existingSecret }}{{ $_ := set $wanted "admin" "token" }}{{ end }}
{{- if and .Values.gateway.enabled (not .Values.gateway.keysSecret) }}{{ $_ := set $wanted "keys" "default" }}{{ end }}
{{- range $name, $entry := $wanted }}
{{- $stored := lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s" $.Release.Name $name) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "anteroom.metadata" (list $ $name) | nindent 2 }}
data:
  {{ $entry }}: {{ dig "data" $entry (randAlphaNum 40 | b64enc) $stored | quote }}
{{- end }}
