{{- if .Values.node.enabled }}
{{- $pod := .Values.node }}
{{- $kubelet := clean $pod.kubeletDir }}
{{- $dev := print $pod.hostRoot "/dev" | clean }}
{{- $sys := print $pod.hostRoot "/sys" | clean }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "berth.nodeLabels" . | nindent 4 }}
spec:
  updateStrategy:
    # Two plugins must never overlap on a node: the old one's exit would unregister the new one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ $pod.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "berth.nodeLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "berth.nodeLabels" . | fromYaml) $pod.podLabels | toYaml | nindent 8 }}
      {{- with $pod.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}-node
      {{- include "berth.placement" (list . $pod) | nindent 6 }}
      {{- with $pod.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $pod.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: node
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - node
            - --cloud={{ .Values.cloud }}
            - --driver-name={{ include "berth.driver" . }}
            - {{ printf "--endpoint=unix://%s/plugins/%s/csi.sock" $kubelet (include "berth.driver" .) | quote }}
            - {{ print "--kubelet-dir=" $kubelet | quote }}
            - {{ print "--host-root=" (clean $pod.hostRoot) | quote }}
            - --node-name=$(NODE_NAME)
            - --http-endpoint=:{{ $pod.port }}
            - --log-level={{ .Values.logLevel }}
            {{- with $pod.metadataURL }}
            - {{ print "--metadata-url=" . | quote }}
            {{- end }}
            {{- include "berth.extraArgs" $pod }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          {{- include "berth.health" (list "metrics" $pod.port) | nindent 10 }}
          # The default path would leave a file in the node's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            runAsUser: 0
          resources:
            {{- toYaml $pod.resources | nindent 12 }}
          # Paths are the same as on the node, so its mount table names devices that it has.
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote $kubelet }}, mountPropagation: Bidirectional}
            - {name: dev, mountPath: {{ quote $dev }}}
            - {name: sys, mountPath: {{ quote $sys }}}
      volumes:
        - {name: kubelet, hostPath: {path: {{ quote $kubelet }}, type: Directory}}
        - {name: dev, hostPath: {path: {{ quote $dev }}, type: Directory}}
        - {name: sys, hostPath: {path: {{ quote $sys }}, type: Directory}}
{{- end }}
