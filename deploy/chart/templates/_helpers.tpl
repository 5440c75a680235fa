{{/* Templates for one component take (list $ "gateway") or (list $ "controller"). */}}

{{- define "anteroom.selector" -}}
app.kubernetes.io/name: anteroom
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "anteroom.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels: {{- include "anteroom.selector" . | nindent 2 }}
{{- end }}

{{- define "anteroom.adminSecret" -}}
{{ .Values.admin.existingSecret | default (printf "%s-admin" .Release.Name) }}
{{- end }}

{{- define "anteroom.keysSecret" -}}
{{ .Values.gateway.keysSecret | default (printf "%s-keys" .Release.Name) }}
{{- end }}

{{/* The address and port to listen on. Takes $ and the port. */}}
{{- define "anteroom.listen" -}}
{{- $address := (first .).Values.listenAddress }}
{{- printf (ternary "[%s]:%d" "%s:%d" (contains ":" $address)) $address (int (last .)) }}
{{- end }}

{{/* The user comes from the image, or on OpenShift from the namespace. */}}
{{- define "anteroom.pod" -}}
{{- $own := get (first .).Values (last .) -}}
priorityClassName: {{ $own.priorityClassName | quote }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  {{- $volume := (first .).Values.store.volume }}
  {{- if and (eq (last .) "gateway") $volume.enabled $volume.fsGroup }}
  fsGroup: {{ int $volume.fsGroup }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "anteroom.container" -}}
{{- $ := first . -}}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources: {{ toJson (get $.Values (last .)).resources }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A Job with its ServiceAccount, scheduled as the controller is. Takes $, its name, its args, its annotations, and the account's if they differ. */}}
{{- define "anteroom.job" -}}
{{- $ := index . 0 }}
{{- $account := printf "%s-%s" $.Release.Name (index . 1) }}
{{- $pod := include "anteroom.pod" (list $ "controller") }}
{{- $container := include "anteroom.container" (list $ "controller") }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $account }}, namespace: {{ $.Release.Namespace }}, annotations: {{ toJson (last .) }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so a different one has a different name.
  name: {{ $account | trunc 54 }}-{{ list $pod $container (index . 2) | toJson | sha256sum | trunc 8 }}
  namespace: {{ $.Release.Namespace }}
  annotations: {{ toJson (index . 3) }}
spec:
  template:
    spec:
      serviceAccountName: {{ $account }}
      restartPolicy: Never
      {{- $pod | nindent 6 }}
      containers:
        - name: {{ index . 1 }}
          args: {{ toJson (index . 2) }}
          {{- $container | nindent 10 }}
{{- end }}

{{/* A component's ServiceAccount and disruption budget, and its Deployment up to its container's args. */}}
{{- define "anteroom.workload" -}}
{{- $ := first . }}
{{- $own := get $.Values (last .) }}
{{- $isGateway := eq (last .) "gateway" }}
{{- $hasVolume := and $isGateway $.Values.store.volume.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "anteroom.metadata" . | nindent 2 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "anteroom.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "anteroom.selector" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "anteroom.metadata" . | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  strategy:
    {{- if $hasVolume }}
    type: Recreate
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels: {{- include "anteroom.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "anteroom.selector" . | nindent 8 }}
      annotations:
        # Restarts the pods when a setting changes that a reload cannot apply.
        {{- $config := $own.config | default dict }}
        anteroom.dev/restart: {{ list $.Values.listenAddress $.Values.redis $config.redis $config.threads (and $isGateway $.Values.store.urlSecret) (dig "store" "max_running_rows" 0 $config) (empty $config.tls) | toJson | sha256sum | trunc 16 | quote }}
        {{- with $own.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $.Release.Name }}-{{ last . }}
      {{- include "anteroom.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "anteroom.selector" . | nindent 14 }}
      containers:
        - name: {{ last . }}
          {{- include "anteroom.container" . | nindent 10 }}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          volumeMounts:
            - {name: files, mountPath: /etc/anteroom, readOnly: true}
          {{- if $hasVolume }}
            - {name: store, mountPath: /var/lib/anteroom}
          # A large report is sorted on disk, and no other folder can be written.
          env: [{name: SQLITE_TMPDIR, value: /var/lib/anteroom}]
          {{- end }}
{{- end }}

{{/* A Role with its binding. Takes $, the component, a suffix, the namespace or "" for the cluster, the rules, and optionally annotations. */}}
{{- define "anteroom.grant" -}}
{{- $ := index . 0 }}
{{- $account := printf "%s-%s" $.Release.Name (index . 1) }}
{{- $namespace := index . 3 }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" (print $account (index . 2)) }}
{{- if gt (len .) 5 }}{{ $_ := set $metadata "annotations" (last .) }}{{ end }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- index . 4 | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
