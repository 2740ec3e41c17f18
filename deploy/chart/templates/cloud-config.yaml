{{- if and .Values.controller.enabled .Values.cloudConfig.content }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "berth.configSecret" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "berth.controllerLabels" . | nindent 4 }}
data:
  {{ include "berth.configKey" . | quote }}: {{ b64enc .Values.cloudConfig.content | quote }}
  {{- range $name, $content := .Values.cloudConfig.files }}
  {{ quote $name }}: {{ b64enc $content | quote }}
  {{- end }}
{{- end }}
