{{- $wanted := dict }}
{{- if not .Values.admin.existingSecret }}{{ $_ := set $wanted "admin" "token" }}{{ end }}
{{- if and .Values.gateway.enabled (not .Values.gateway.keysSecret) }}{{ $_ := set $wanted "keys" "default" }}{{ end }}
{{- /* `helm template`, and so Argo CD, sees no cluster and could not keep a value. A Job generates it then. */}}
{{- $seesCluster := lookup "v1" "Secret" .Release.Namespace "" }}
{{- $names := list }}
{{- $args := list "fill-secrets" (print "--namespace=" .Release.Namespace) }}
{{- range $suffix, $entry := $wanted }}
{{- $name := printf "%s-%s" $.Release.Name $suffix }}
{{- $names = append $names $name }}
{{- $args = append $args (printf "%s=%s" $name $entry) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "anteroom.metadata" (list $ $suffix) | nindent 2 }}
{{- if $seesCluster }}
data:
  {{ $entry }}: {{ dig "data" $entry (randAlphaNum 40 | b64enc) (lookup "v1" "Secret" $.Release.Namespace $name) | quote }}
{{- end }}
{{- end }}
{{- if and $wanted (not $seesCluster) }}
{{- $rules := printf "- {apiGroups: [''], resources: [secrets], resourceNames: %s, verbs: [get, update]}" (toJson $names) }}
{{ include "anteroom.grant" (list $ "secrets" "" .Release.Namespace $rules) }}
{{ include "anteroom.job" (list $ "secrets" $args dict) }}
{{- end }}
