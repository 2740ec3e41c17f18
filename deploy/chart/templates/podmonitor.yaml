{{- if .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (include "berth.labels" . | fromYaml) .Values.metrics.podMonitorLabels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
    - port: attacher
{{- end }}
