{{- /* The admin ports have Services of their own, so that a LoadBalancer never exposes them. */}}
{{- range $component := list "gateway" "controller" }}
{{- if (get $.Values $component).enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "anteroom.metadata" (list $ (print $component "-admin")) | nindent 2 }}
spec:
  selector: {{- include "anteroom.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: admin, port: {{ $.Values.admin.port }}, targetPort: admin}
{{- end }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: anteroom
      app.kubernetes.io/instance: {{ .Release.Name }}
  endpoints:
    - port: admin
      interval: 15s
      # The controller's series have a `namespace` of their own.
      honorLabels: true
      authorization:
        credentials: {name: {{ include "anteroom.adminSecret" . }}, key: token}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.prometheusRule.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-grafana
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.grafanaDashboard.labels }}
data:
  anteroom.json: {{ .Files.Get "files/grafana.json" | toJson }}
{{- end }}
