apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
registerWithTaints: [{key: $STARTUP_TAINT, effect: NoSchedule}]

# Only the API server can reach this kubelet.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}

# Shorter timers. A mount and a detach each wait for the next status report.
nodeStatusUpdateFrequency: 1s
nodeLeaseDurationSeconds: 8
syncFrequency: 5s
kubeAPIQPS: 200
kubeAPIBurst: 400
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
featureGates: {KubeletCrashLoopBackOffMax: true}

# The machine is not this node's own.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
makeIPTablesUtilChains: false
resolvConf: ""
oomScoreAdj: 0
maxOpenFiles: 20000
volumePluginDir: /var/lib/kubelet/flexvolume
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
