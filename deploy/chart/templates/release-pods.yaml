{{- /* Once the controller is gone, nothing else would take its gate off the pods that it held. */}}
{{- $when := "post-delete" }}
{{- if not .Values.controller.enabled }}
{{- $wasEnabled := lookup "apps/v1" "Deployment" .Release.Namespace (print .Release.Name "-controller") }}
{{- $when = ternary "" "post-upgrade" (empty $wasEnabled) }}
{{- /* `helm template`, and so Argo CD, sees no cluster and cannot tell whether there was one. */}}
{{- if not (lookup "v1" "Secret" .Release.Namespace "") }}{{ $when = "post-upgrade" }}{{ end }}
{{- end }}
{{- if and $when .Values.controller.releasePods }}
{{- $hook := dict "helm.sh/hook" $when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $hook }}
{{ include "anteroom.grant" (list $ "release-pods" "" "" "- {apiGroups: [''], resources: [pods], verbs: [list, patch]}" $first) }}
{{ include "anteroom.job" (list $ "release-pods" (list "release-pods") $hook $first) }}
{{- end }}
