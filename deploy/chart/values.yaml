# Required: azure or vsphere.
cloud: ""

# Required: Berth's image. None is published; `make image` builds one.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Empty means the official driver's name, disk.csi.azure.com or csi.vsphere.vmware.com.
# Kubernetes routes in-tree volumes to no other.
driverName: ""

# debug, info, warn or error.
logLevel: info

# azure.json, or a vSphere config in any of its three formats. Give content or existingSecret.
# With neither, Azure reads the Secret kube-system/azure-cloud-provider.
# Rotated credentials reach the controller without a restart.
cloudConfig:
  # The file itself: --set-file cloudConfig.content=FILE
  content: ""
  # Files that content refers to. --set-file cloudConfig.files.ca=FILE makes /etc/berth/ca.
  files: {}
  # A Secret in the release's namespace. Each of its keys becomes a file in /etc/berth.
  existingSecret: ""
  # The config's key in the Secret. Empty means cloud-config on Azure, csi-vsphere.conf on vSphere.
  key: ""
  # Secrets that the config names for its credentials, as {namespace, name}. The controller
  # may read these and no others.
  credentialSecrets: []

# Azure only. Signs in with a federated token of the controller's service account. No webhook is needed.
workloadIdentity:
  clientID: ""
  # Empty means the config's tenantId.
  tenantID: ""

# The tag on new disks and snapshots. Empty means the UID of the kube-system namespace.
clusterID: ""

# Sets the out-of-service taint on a node that is not ready and whose VM is off or deleted.
# The taint releases the volumes of every driver on that node.
failover:
  enabled: false
  # The most nodes that may carry the taint at once.
  maxNodes: 1

# Azure only. Forces a detach that has taken this long, such as 10m. Writes that the guest has
# not flushed are lost. Empty means never.
forceDetachAfter: ""

# Provisions a waiting claim whose pod was placed without the scheduler's volume binding.
claimRescue: true

# vSphere only. Tells the scheduler how much room each zone has. Leave it off unless the config
# names topology categories: without zones nothing is reported, and no new claim is scheduled.
storageCapacity: false

# Berth's containers always serve /metrics and /healthz, on the ports below.
metrics:
  # Makes a PodMonitor, whose CRD comes with the Prometheus operator.
  podMonitor: false
  podMonitorLabels: {}

controller:
  enabled: true
  # One is active, with all its sidecars. The others stand by, and count as ready.
  replicas: 2
  port: 29810
  # With this, each replica needs a node of its own.
  hostNetwork: false
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  # Empty means that replicas prefer different nodes.
  affinity: {}
  # The driver's start-up taint is always tolerated too, since the controller is what lifts it.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    - {key: CriticalAddonsOnly, operator: Exists}
  podLabels: {}
  podAnnotations: {}
  extraArgs: []
  # Such as HTTPS_PROXY.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 1Gi}

attacher:
  # berth, or stock for external-attacher, which does no claim rescue. Either can replace
  # the other while volumes are attached.
  kind: berth
  stockImage: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
  port: 29811
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 1Gi}

provisioner:
  image: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 1Gi}

resizer:
  image: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 1Gi}

# The snapshot CRDs and the snapshot controller belong to the cluster, and are not installed here.
snapshotter:
  enabled: true
  image: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 1Gi}

node:
  enabled: true
  # Kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # The directory on the node that holds dev/ and sys/.
  hostRoot: /
  # Azure only. Empty means Azure's instance metadata service.
  metadataURL: ""
  port: 29812
  hostNetwork: true
  priorityClassName: system-node-critical
  nodeSelector: {}
  affinity: {}
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  # How many nodes are upgraded at once. Mounted volumes stay in use meanwhile.
  maxUnavailable: 10%
  extraArgs: []
  # No memory limit: checking a large file system can take gigabytes.
  resources:
    requests: {cpu: 10m, memory: 40Mi}
