{{- if .Values.controller.enabled }}
{{- $pod := .Values.controller }}
{{- $secret := include "berth.configSecret" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "berth.controllerLabels" . | nindent 4 }}
spec:
  replicas: {{ $pod.replicas }}
  {{- if $pod.hostNetwork }}
  strategy:
    # An extra pod might find no node with its ports free.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "berth.controllerLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "berth.controllerLabels" . | fromYaml) $pod.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" "controller") $pod.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      {{- include "berth.placement" (list . $pod) | nindent 6 }}
      tolerations:
        - {key: {{ include "berth.driver" . }}/agent-not-ready, operator: Exists}
        {{- with $pod.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      affinity:
        {{- if $pod.affinity }}
        {{- toYaml $pod.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "berth.controllerLabels" . | nindent 20 }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: {{ quote .Values.image }}
          args:
            - controller
            - --cloud={{ .Values.cloud }}
            - --driver-name={{ include "berth.driver" . }}
            - --endpoint=unix:///csi/csi.sock
            - --http-endpoint=:{{ $pod.port }}
            - --log-level={{ .Values.logLevel }}
            {{- if $secret }}
            - --cloud-config=/etc/berth/{{ include "berth.configKey" . }}
            {{- end }}
            {{- with .Values.clusterID }}
            - {{ print "--cluster-id=" . | quote }}
            {{- end }}
            {{- if .Values.failover.enabled }}
            - --failover
            - --failover-max-nodes={{ .Values.failover.maxNodes }}
            {{- end }}
            {{- with .Values.forceDetachAfter }}
            - --force-detach-after={{ . }}
            {{- end }}
            {{- include "berth.extraArgs" $pod }}
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            {{- with .Values.workloadIdentity.clientID }}
            - {name: AZURE_CLIENT_ID, value: {{ quote . }}}
            - {name: AZURE_FEDERATED_TOKEN_FILE, value: /var/run/secrets/azure/token}
            {{- end }}
            {{- with .Values.workloadIdentity.tenantID }}
            - {name: AZURE_TENANT_ID, value: {{ quote . }}}
            {{- end }}
            {{- with $pod.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "berth.health" (list "metrics" $pod.port) | nindent 10 }}
          {{- include "berth.unprivileged" (list . $pod) | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            {{- if $secret }}
            # The whole Secret: a subPath mount would never see a rotation.
            - {name: cloud-config, mountPath: /etc/berth, readOnly: true}
            {{- end }}
            {{- if .Values.workloadIdentity.clientID }}
            - {name: azure-token, mountPath: /var/run/secrets/azure, readOnly: true}
            {{- end }}
            {{- with $pod.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        - name: attacher
          {{- if eq .Values.attacher.kind "berth" }}
          image: {{ quote .Values.image }}
          args:
            - attacher
            - --csi-address=/csi/csi.sock
            - --http-endpoint=:{{ .Values.attacher.port }}
            - --log-level={{ .Values.logLevel }}
            - --claim-rescue={{ .Values.claimRescue }}
            {{- include "berth.extraArgs" .Values.attacher }}
          {{- include "berth.health" (list "attacher" .Values.attacher.port) | nindent 10 }}
          {{- else }}
          image: {{ quote .Values.attacher.stockImage }}
          args:
            {{- include "berth.sidecarArgs" . | nindent 12 }}
            - --timeout=20m
            - --worker-threads=1000
            {{- include "berth.extraArgs" .Values.attacher }}
          {{- end }}
          {{- include "berth.unprivileged" (list . .Values.attacher) | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        # The stock sidecars have no probes: on a standby they serve nothing until it takes over.
        - name: provisioner
          image: {{ quote .Values.provisioner.image }}
          args:
            {{- include "berth.sidecarArgs" . | nindent 12 }}
            - --timeout=5m
            - --extra-create-metadata
            - --default-fstype=ext4
            {{- if eq .Values.cloud "azure" }}
            - --strict-topology
            {{- end }}
            {{- if .Values.storageCapacity }}
            - --enable-capacity
            - --capacity-ownerref-level=2
            {{- end }}
            {{- include "berth.extraArgs" .Values.provisioner }}
          {{- if .Values.storageCapacity }}
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{- end }}
          {{- include "berth.unprivileged" (list . .Values.provisioner) | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: resizer
          image: {{ quote .Values.resizer.image }}
          args:
            {{- include "berth.sidecarArgs" . | nindent 12 }}
            - --timeout=5m
            # Volumes grow in use, so the resizer need not watch every pod.
            - --handle-volume-inuse-error=false
            {{- include "berth.extraArgs" .Values.resizer }}
          {{- include "berth.unprivileged" (list . .Values.resizer) | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        {{- if .Values.snapshotter.enabled }}
        - name: snapshotter
          image: {{ quote .Values.snapshotter.image }}
          args:
            {{- include "berth.sidecarArgs" . | nindent 12 }}
            - --timeout=5m
            - --extra-create-metadata
            {{- include "berth.extraArgs" .Values.snapshotter }}
          {{- include "berth.unprivileged" (list . .Values.snapshotter) | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        {{- end }}
      volumes:
        - {name: socket, emptyDir: {}}
        {{- if $secret }}
        - name: cloud-config
          secret: {secretName: {{ quote $secret }}, defaultMode: 288} # 0440
        {{- end }}
        {{- if .Values.workloadIdentity.clientID }}
        - name: azure-token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: "api://AzureADTokenExchange", expirationSeconds: 3600}
        {{- end }}
        {{- with $pod.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "berth.controllerLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "berth.controllerLabels" . | nindent 6 }}
{{- end }}
