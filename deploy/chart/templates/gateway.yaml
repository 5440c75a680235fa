{{- if .Values.gateway.enabled }}
{{- $own := .Values.gateway }}
{{- $config := deepCopy $own.config }}
{{- $_ := set $config "listen" (include "anteroom.listen" (list $ $own.port)) }}
{{- $_ = set $config "admin" (dict "listen" (include "anteroom.listen" (list $ .Values.admin.port)) "token" (dict "file" "admin/token")) }}
{{- $_ = set $config "drain_delay" (printf "%ds" (int $own.drainDelaySeconds)) }}
{{- $_ = set $config "drain_timeout" (printf "%ds" (int $own.drainTimeoutSeconds)) }}
{{- if or .Values.redis.url $config.redis }}
{{- $redis := dict "replicas" (max 1 $own.replicas) }}
{{- with .Values.redis.url }}{{ $_ = set $redis "url" . }}{{ end }}
{{- if .Values.redis.passwordSecret }}{{ $_ = set $redis "password" (dict "file" "redis/password") }}{{ end }}
{{- $_ = set $config "redis" (merge ($config.redis | default dict) $redis) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "anteroom.metadata" (list $ "gateway") | nindent 2 }}
data:
  anteroom.yaml: | {{- toYaml $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "anteroom.metadata" (list $ "gateway") | nindent 2 }}
spec:
  type: {{ $own.serviceType }}
  selector: {{- include "anteroom.selector" (list $ "gateway") | nindent 4 }}
  ports:
    - {name: http, port: {{ $own.port }}, targetPort: http}
---
{{ include "anteroom.workload" (list $ "gateway") }}
          args: [serve, --config, /etc/anteroom/anteroom.yaml]
          ports:
            - {name: http, containerPort: {{ $own.port }}}
            - {name: admin, containerPort: {{ .Values.admin.port }}}
      terminationGracePeriodSeconds: {{ add $own.drainDelaySeconds $own.drainTimeoutSeconds 10 }}
      volumes:
        - name: files
          projected:
            sources:
              - configMap: {name: {{ .Release.Name }}-gateway}
              - secret: {name: {{ include "anteroom.keysSecret" . }}}
              - secret:
                  name: {{ include "anteroom.adminSecret" . }}
                  items: [{key: token, path: admin/token}]
              {{- with .Values.redis.passwordSecret }}
              - secret:
                  name: {{ . }}
                  items: [{key: password, path: redis/password}]
              {{- end }}
{{- $watched := list }}
{{- range $config.pools }}
{{- with .kubernetes }}{{ $watched = append $watched (.namespace | default $.Release.Namespace) }}{{ end }}
{{- end }}
{{- range uniq $watched }}
{{ include "anteroom.grant" (list $ "gateway" "" . "- {apiGroups: [''], resources: [pods], verbs: [list, watch]}") }}
{{- end }}
{{- end }}
