{{- if .Values.controller.enabled }}
{{- $name := print .Release.Name "-controller" }}
{{- $labels := include "berth.controllerLabels" . }}
{{- $subject := printf "{kind: ServiceAccount, name: %s, namespace: %q}" $name .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
rules:
  # Provisioning, resizing and claim rescue.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, volumeattributesclasses, csinodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
  # Attaching.
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
  # A node's topology and limit, and its taints.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch]}
  # The cluster's ID.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  # Restoring. The provisioner holds a snapshot with a finalizer meanwhile.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents, volumesnapshotclasses], verbs: [get, list, watch]}
  {{- if .Values.snapshotter.enabled }}
  # Taking snapshots.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents, volumesnapshotcontents/status], verbs: [update, patch]}
  {{- end }}
  {{- if eq .Values.cloud "vsphere" }}
  # The official driver's record of in-tree disks, which keeps the way back open.
  - {apiGroups: [cns.vmware.com], resources: [cnsvspherevolumemigrations], verbs: [list, create, delete]}
  {{- end }}
  # berth doctor, nodes, volumes and explain, when run in this pod.
  - {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [get, list]}
  - {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [snapshot-controller-leader], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {{ $subject }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  {{- if eq .Values.cloud "vsphere" }}
  # Records of unfinished creates and of in-tree disks.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, delete]}
  {{- end }}
  {{- if .Values.storageCapacity }}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, patch, delete]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {{ $subject }}
{{- $secrets := .Values.cloudConfig.credentialSecrets }}
{{- if not (include "berth.configSecret" .) }}
{{- $secrets = append $secrets (dict "namespace" "kube-system" "name" "azure-cloud-provider") }}
{{- end }}
{{- range uniq $secrets }}
{{- $role := printf "%s-read-%s" $.Release.Name .name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $role }}
  namespace: {{ quote .namespace }}
  labels:
    {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote .name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $role }}
  namespace: {{ quote .namespace }}
  labels:
    {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $role }}}
subjects:
  - {{ $subject }}
{{- end }}
{{- end }}
