{{- if .Values.gateway.enabled }}
{{- $own := .Values.gateway }}
{{- $config := deepCopy $own.config }}
{{- $_ := set $config "listen" (include "anteroom.listen" (list $ $own.port)) }}
{{- $_ = set $config "admin" (merge (dict "listen" (include "anteroom.listen" (list $ .Values.admin.port)) "token" (dict "file" "admin/token")) (omit ($config.admin | default dict) "listen" "token")) }}
{{- $_ = set $config "drain_delay" (printf "%ds" (int $own.drainDelaySeconds)) }}
{{- $_ = set $config "drain_timeout" (printf "%ds" (int $own.drainTimeoutSeconds)) }}
{{- if or .Values.redis.url $config.redis }}
{{- $redis := dict "replicas" (max 1 $own.replicas) }}
{{- with .Values.redis.url }}{{ $_ = set $redis "url" . }}{{ end }}
{{- if .Values.redis.passwordSecret }}{{ $_ = set $redis "password" (dict "file" "redis/password") }}{{ end }}
{{- $_ = set $config "redis" (merge ($config.redis | default dict) $redis) }}
{{- end }}
{{- $volume := .Values.store.volume }}
{{- $store := $config.store | default dict }}
{{- if and $volume.enabled (or .Values.store.urlSecret (gt (int $own.replicas) 1)) }}
{{- fail "store.volume is for one gateway; for several, set store.urlSecret and not store.volume.enabled" }}
{{- else if $volume.enabled }}
{{- $_ = set $config "store" (set $store "path" "/var/lib/anteroom/anteroom.db") }}
{{- else if .Values.store.urlSecret }}
{{- $_ = set $config "store" (set $store "url" (dict "file" "store/url")) }}
{{- else if $store.path }}
{{- fail "a pod has no disk for gateway.config.store.path; set store.volume.enabled" }}
{{- end }}
{{- if and $volume.enabled (not $volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "anteroom.metadata" (list $ "store") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote $volume.size }}}}
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
---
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
          {{- with $own.env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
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
              {{- with .Values.store.urlSecret }}
              - secret:
                  name: {{ . }}
                  items: [{key: url, path: store/url}]
              {{- end }}
        {{- if $volume.enabled }}
        - name: store
          persistentVolumeClaim: {claimName: {{ $volume.existingClaim | default (printf "%s-store" .Release.Name) }}}
        {{- end }}
{{- $watched := list }}
{{- range $config.pools }}
{{- with .kubernetes }}{{ $watched = append $watched (.namespace | default $.Release.Namespace) }}{{ end }}
{{- end }}
{{- range uniq $watched }}
{{ include "anteroom.grant" (list $ "gateway" "" . "- {apiGroups: [''], resources: [pods], verbs: [list, watch]}") }}
{{- end }}
{{- end }}
