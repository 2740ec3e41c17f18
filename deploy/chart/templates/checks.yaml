{{- /* What the schema cannot say clearly. */ -}}
{{- $config := .Values.cloudConfig }}
{{- if not .Values.image }}
{{- fail "image is not set, and none is published: build one with `make image`, push it, and pass --set image=NAME" }}
{{- end }}
{{- if and $config.content $config.existingSecret }}
{{- fail "cloudConfig.content and cloudConfig.existingSecret are both set: keep one" }}
{{- end }}
{{- if and $config.files (not $config.content) }}
{{- fail "cloudConfig.files needs cloudConfig.content: with an existing Secret, add the files to that Secret" }}
{{- end }}
{{- if eq .Values.cloud "vsphere" }}
{{- if and .Values.controller.enabled (not (include "berth.configSecret" .)) }}
{{- fail "vSphere needs a config: pass --set-file cloudConfig.content=FILE or --set cloudConfig.existingSecret=NAME" }}
{{- end }}
{{- range $name, $value := dict "workloadIdentity.clientID" .Values.workloadIdentity.clientID "forceDetachAfter" .Values.forceDetachAfter "node.metadataURL" .Values.node.metadataURL }}
{{- if $value }}
{{- fail (printf "%s is for Azure only: remove it" $name) }}
{{- end }}
{{- end }}
{{- else if .Values.storageCapacity }}
{{- fail "storageCapacity is for vSphere only: remove it" }}
{{- end }}
{{- if and .Values.workloadIdentity.tenantID (not .Values.workloadIdentity.clientID) }}
{{- fail "workloadIdentity.tenantID needs workloadIdentity.clientID: set both, or neither" }}
{{- end }}
