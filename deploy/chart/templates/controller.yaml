{{- if .Values.controller.enabled }}
apiVersion: v1
kind: Service
metadata: {{- include "anteroom.metadata" (list $ "webhook") | nindent 2 }}
spec:
  selector: {{- include "anteroom.selector" (list $ "controller") | nindent 4 }}
  ports:
    - {name: webhook, port: {{ .Values.webhook.servicePort }}, targetPort: webhook}
---
{{ include "anteroom.workload" (list $ "controller") }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            - --webhook-listen={{ include "anteroom.listen" (list $ .Values.webhook.port) }}
            - --admin-listen={{ include "anteroom.listen" (list $ .Values.admin.port) }}
            - --admin-token-file=/etc/anteroom/token
            - --service={{ .Release.Name }}-webhook
            - --webhook-configuration={{ .Release.Name }}
            {{- with .Values.autoscaler.gatewayNetworks }}
            - --gateway-networks={{ join "," . }}
            {{- end }}
            {{- if .Values.gateway.enabled }}
            - --gateway-selector=app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/component=gateway
            - --gateway-port={{ .Values.admin.port }}
            {{- end }}
          ports:
            - {name: webhook, containerPort: {{ .Values.webhook.port }}}
            - {name: admin, containerPort: {{ .Values.admin.port }}}
      volumes:
        - name: files
          projected:
            sources:
              - secret:
                  name: {{ include "anteroom.adminSecret" . }}
                  items: [{key: token, path: token}]
{{- with .Values.policy }}
---
apiVersion: anteroom.dev/v1alpha1
kind: GpuPolicy
metadata: {name: default}
spec: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
