apiVersion: v2
name: berth
description: Kubernetes block volumes on vSphere and Azure
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [csi, storage, azure, vsphere]
