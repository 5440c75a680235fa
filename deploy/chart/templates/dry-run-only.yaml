{{- if .Values.controller.enabled }}
# The autoscaler learns what admission makes of a pod by a dry run. RBAC cannot allow only that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ .Release.Name }}-dry-run-only}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [''], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}-controller'
  validations:
    - expression: request.dryRun
      message: Anteroom's controller may create pods only as a dry run
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ .Release.Name }}-dry-run-only}
spec:
  policyName: {{ .Release.Name }}-dry-run-only
  validationActions: [Deny]
{{- end }}
