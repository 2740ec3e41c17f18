# A pod that adds a line to its volume each time it starts: kubectl logs app
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: app
spec:
  storageClassName: berth
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: app
spec:
  # The cluster of `make cluster` has no pod network. Elsewhere, leave this out.
  hostNetwork: true
  containers:
    - name: app
      image: busybox:stable
      command: [sh, -c, "date >>/data/starts; cat /data/starts; trap exit TERM; sleep 86400 & wait"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - {name: data, persistentVolumeClaim: {claimName: app}}
