# Rendered from deploy/chart by `make manifests`. Do not edit.
# No image is published: replace berth.invalid/replace-me by your own.
---
# Source: berth/templates/controller.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-controller
  namespace: vmware-system-csi
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: controller
---
# Source: berth/templates/controller-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-controller
  namespace: vmware-system-csi
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
---
# Source: berth/templates/node-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-node
  namespace: vmware-system-csi
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
---
# Source: berth/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-controller
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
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
  # Taking snapshots.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents, volumesnapshotcontents/status], verbs: [update, patch]}
  # The official driver's record of in-tree disks, which keeps the way back open.
  - {apiGroups: [cns.vmware.com], resources: [cnsvspherevolumemigrations], verbs: [list, create, delete]}
  # berth doctor, nodes, volumes and explain, when run in this pod.
  - {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [get, list]}
  - {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [snapshot-controller-leader], verbs: [get]}
---
# Source: berth/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-node
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
---
# Source: berth/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-controller
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-controller}
subjects:
  - {kind: ServiceAccount, name: berth-controller, namespace: "vmware-system-csi"}
---
# Source: berth/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-node
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-node}
subjects:
  - {kind: ServiceAccount, name: berth-node, namespace: "vmware-system-csi"}
---
# Source: berth/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-controller
  namespace: vmware-system-csi
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  # Records of unfinished creates and of in-tree disks.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, delete]}
---
# Source: berth/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-controller
  namespace: vmware-system-csi
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-controller}
subjects:
  - {kind: ServiceAccount, name: berth-controller, namespace: "vmware-system-csi"}
---
# Source: berth/templates/node.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-node
  namespace: vmware-system-csi
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
spec:
  updateStrategy:
    # Two plugins must never overlap on a node: the old one's exit would unregister the new one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: node
  template:
    metadata:
      labels:
        app.kubernetes.io/component: node
        app.kubernetes.io/instance: berth
        app.kubernetes.io/name: berth
    spec:
      serviceAccountName: berth-node
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: "system-node-critical"
      hostNetwork: true
      tolerations:
        - operator: Exists
      containers:
        - name: node
          image: "berth.invalid/replace-me"
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --cloud=vsphere
            - --driver-name=csi.vsphere.vmware.com
            - "--endpoint=unix:///var/lib/kubelet/plugins/csi.vsphere.vmware.com/csi.sock"
            - "--kubelet-dir=/var/lib/kubelet"
            - "--host-root=/"
            - --node-name=$(NODE_NAME)
            - --http-endpoint=:29812
            - --log-level=info
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: metrics, containerPort: 29812}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          # The default path would leave a file in the node's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            runAsUser: 0
          resources:
            requests:
              cpu: 10m
              memory: 40Mi
          # Paths are the same as on the node, so its mount table names devices that it has.
          volumeMounts:
            - {name: kubelet, mountPath: "/var/lib/kubelet", mountPropagation: Bidirectional}
            - {name: dev, mountPath: "/dev"}
            - {name: sys, mountPath: "/sys"}
      volumes:
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
        - {name: dev, hostPath: {path: "/dev", type: Directory}}
        - {name: sys, hostPath: {path: "/sys", type: Directory}}
---
# Source: berth/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-controller
  namespace: vmware-system-csi
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/instance: berth
        app.kubernetes.io/name: berth
      annotations:
        kubectl.kubernetes.io/default-container: controller
    spec:
      serviceAccountName: berth-controller
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: "system-cluster-critical"
      tolerations:
        - {key: csi.vsphere.vmware.com/agent-not-ready, operator: Exists}
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: berth
                    app.kubernetes.io/instance: "berth"
                    app.kubernetes.io/component: controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: "berth.invalid/replace-me"
          args:
            - controller
            - --cloud=vsphere
            - --driver-name=csi.vsphere.vmware.com
            - --endpoint=unix:///csi/csi.sock
            - --http-endpoint=:29810
            - --log-level=info
            - --cloud-config=/etc/berth/csi-vsphere.conf
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports:
            - {name: metrics, containerPort: 29810}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - {name: socket, mountPath: /csi}
            # The whole Secret: a subPath mount would never see a rotation.
            - {name: cloud-config, mountPath: /etc/berth, readOnly: true}
        - name: attacher
          image: "berth.invalid/replace-me"
          args:
            - attacher
            - --csi-address=/csi/csi.sock
            - --http-endpoint=:29811
            - --log-level=info
            - --claim-rescue=true
          ports:
            - {name: attacher, containerPort: 29811}
          startupProbe:
            httpGet: {path: /healthz, port: attacher}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: attacher}
            timeoutSeconds: 5
            failureThreshold: 6
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - {name: socket, mountPath: /csi}
        # The stock sidecars have no probes: on a standby they serve nothing until it takes over.
        - name: provisioner
          image: "registry.k8s.io/sig-storage/csi-provisioner:v6.4.1"
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            - --kube-api-qps=200
            - --kube-api-burst=400
            - --timeout=5m
            - --extra-create-metadata
            - --default-fstype=ext4
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 32Mi
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: resizer
          image: "registry.k8s.io/sig-storage/csi-resizer:v2.3.1"
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            - --kube-api-qps=200
            - --kube-api-burst=400
            - --timeout=5m
            # Volumes grow in use, so the resizer need not watch every pod.
            - --handle-volume-inuse-error=false
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 32Mi
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: snapshotter
          image: "registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1"
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            - --kube-api-qps=200
            - --kube-api-burst=400
            - --timeout=5m
            - --extra-create-metadata
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 32Mi
          volumeMounts:
            - {name: socket, mountPath: /csi}
      volumes:
        - {name: socket, emptyDir: {}}
        - name: cloud-config
          secret: {secretName: "vsphere-config-secret", defaultMode: 288} # 0440
---
# Source: berth/templates/csidriver.yaml
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.vsphere.vmware.com
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
spec:
  attachRequired: true
  podInfoOnMount: false
  fsGroupPolicy: ReadWriteOnceWithFSType
  storageCapacity: false
