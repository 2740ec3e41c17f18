apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ include "berth.driver" . }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  attachRequired: true
  podInfoOnMount: false
  fsGroupPolicy: {{ eq .Values.cloud "azure" | ternary "File" "ReadWriteOnceWithFSType" }}
  storageCapacity: {{ .Values.storageCapacity }}
