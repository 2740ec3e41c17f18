# Prometheus alert rules for Berth. docs/monitoring.md says how to load them.
groups:
  - name: berth
    rules:
      - alert: BerthControllerDown
        expr: absent(berth_pending_operations)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Berth controller is being scraped.
          description: If none runs, no disk is created, attached or detached. Run `berth doctor`, and check the scrape config.

      - alert: BerthAttacherHasNoLeader
        expr: max by (job) (berth_attacher_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No attacher holds the Lease.
          description: No disk is attached or detached. Read the logs of the attacher and the controller, and look for a stock attacher that holds the Lease.

      - alert: BerthAttachmentStuck
        expr: max by (job, operation) (berth_attacher_oldest_seconds) > 600
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A volume has waited {{ $value | humanizeDuration }} to {{ $labels.operation }}.
          description: Find it with `kubectl get volumeattachments`, and run `berth explain` on its claim.

      - alert: BerthCloudRefusesAccess
        expr: sum by (job, code) (increase(berth_rpc_duration_seconds_count{code=~"Unauthenticated|PermissionDenied"}[10m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The cloud refuses Berth's login or one of its calls ({{ $labels.code }}).
          description: Run `berth doctor`, which names the credential or the privilege.

      - alert: BerthCallsFailing
        expr: |
          sum by (job, method) (increase(berth_rpc_duration_seconds_count{code!="OK"}[15m]))
            / sum by (job, method) (increase(berth_rpc_duration_seconds_count[15m])) > 0.5
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the calls to {{ $labels.method }} fail.'
          description: The warnings in Berth's logs name the volume, the node and the cause. Run `berth explain` on the pod that waits.

      - alert: BerthCloudThrottling
        expr: sum by (job) (increase(berth_cloud_throttled_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cloud keeps turning Berth's calls away for their rate.
          description: Berth paces itself, so look for other clients of the same subscription or vCenter.

      - alert: BerthQueueStalled
        expr: max by (job) (berth_queue_oldest_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A change to a VM's disks has been queued for {{ $value | humanizeDuration }}.
          description: The VM is busy or its write quota is spent. Look for a long operation on it in the cloud.

      - alert: BerthDiskDetachedByOthers
        expr: sum by (job) (increase(berth_attacher_lost_attachments_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A disk was found detached while Kubernetes had it attached.
          description: Berth attaches it again, but its pod must be restarted. The attacher's log names the volume.

      - alert: BerthNodeFailedOver
        expr: max by (job) (berth_failover_tainted_nodes) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} nodes have the out-of-service taint, since their VMs are off or deleted.'
          description: Start the VM or delete the Node. Until then it counts against the cap on failover.

      - alert: BerthFailoverCapped
        expr: sum by (job) (increase(berth_failover_capped_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A dead node keeps its pods and disks, because failover is at its cap.
          description: Run `berth nodes`. Delete the Nodes that are gone, or raise failover.maxNodes.
