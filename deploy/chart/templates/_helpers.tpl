{{- define "berth.driver" -}}
{{ .Values.driverName | default (eq .Values.cloud "azure" | ternary "disk.csi.azure.com" "csi.vsphere.vmware.com") }}
{{- end }}

{{- define "berth.labels" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The operator commands find an install by these labels. */}}
{{- define "berth.controllerLabels" -}}
{{ include "berth.labels" . }}
app.kubernetes.io/component: controller
{{- end }}

{{- define "berth.nodeLabels" -}}
{{ include "berth.labels" . }}
app.kubernetes.io/component: node
{{- end }}

{{/* The Secret that is mounted at /etc/berth. Empty if the config is read through the API. */}}
{{- define "berth.configSecret" -}}
{{ if .Values.cloudConfig.content }}{{ .Release.Name }}-cloud-config{{ else }}{{ .Values.cloudConfig.existingSecret }}{{ end }}
{{- end }}

{{- define "berth.configKey" -}}
{{ .Values.cloudConfig.key | default (eq .Values.cloud "azure" | ternary "cloud-config" "csi-vsphere.conf") }}
{{- end }}

{{/* Where a pod runs. Takes the root and the pod's values. */}}
{{- define "berth.placement" -}}
{{- $root := index . 0 }}{{ $pod := index . 1 -}}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") $pod.nodeSelector | toYaml | nindent 2 }}
{{- with $pod.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- if $pod.hostNetwork }}
hostNetwork: true
{{- end }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The port and probes of one of Berth's servers. Takes the port's name and number. */}}
{{- define "berth.health" -}}
ports:
  - {name: {{ index . 0 }}, containerPort: {{ index . 1 }}}
startupProbe:
  httpGet: {path: /healthz, port: {{ index . 0 }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: {{ index . 0 }}}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* What each container of the controller's pod has. Takes the root and the container's values. */}}
{{- define "berth.unprivileged" -}}
imagePullPolicy: {{ (index . 0).Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources:
  {{- toYaml (index . 1).resources | nindent 2 }}
{{- end }}

{{- define "berth.sidecarArgs" -}}
- --csi-address=/csi/csi.sock
- --leader-election
- --leader-election-retry-period=2s
- --kube-api-qps=200
- --kube-api-burst=400
{{- end }}

{{- define "berth.extraArgs" -}}
{{- range .extraArgs }}
            - {{ quote . }}
{{- end }}
{{- end }}
