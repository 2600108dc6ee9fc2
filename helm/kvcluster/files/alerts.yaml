groups:
  - name: kvcluster
    rules:
      - alert: KVClusterGone
        expr: >-
          max by (deployment) (max_over_time(ray_kvcluster_shards[1h]))
          unless on (deployment) ray_kvcluster_shards
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }}'s supervisor has stopped reporting."
          description: Unless it was taken down, check Ray's head, and deploy again.
      - alert: KVClusterShardsDown
        expr: sum by (deployment) (ray_kvcluster_shards{state!="serving"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of {{ $labels.deployment }}'s shards are not serving."
          description: The supervisor's log in Ray's dashboard names each, and the cause.
      - alert: KVClusterShardRestarting
        expr: sum by (deployment, shard) (increase(ray_kvcluster_restarts_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}/{{ $labels.shard }} keeps restarting, and loses its memory each time."
          description: Look for its cause of death in Ray's dashboard. Often it is the memory limit.
      - alert: KVClusterEnginesRefused
        expr: sum by (deployment) (ray_kvcluster_refused_workers) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} refuses engines, which serve without the cache."
          description: "`kvcluster doctor` names each worker, and the cause."
      - alert: KVClusterIndexFailing
        expr: sum by (deployment) (rate(ray_kvcluster_index_failures_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}'s shards cannot write to Redis."
          description: Only local hits go on. Check that Redis is reachable and has memory left.
      - alert: KVClusterCorruptTransfers
        expr: >-
          sum by (deployment, shard)
          (increase(ray_kvcluster_failed_pulls_total{reason="checksum"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}/{{ $labels.shard }} received damaged pages."
          description: They were discarded. Suspect that node's network or memory.
      - alert: KVClusterLoadsFailing
        expr: >-
          sum by (deployment) (rate(ray_kvcluster_misses_total{reason!~"cold|short|declined|engine"}[5m]))
          / sum by (deployment) (rate(ray_kvcluster_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of {{ $labels.deployment }}'s requests miss because of a failure."
          description: The panel "Misses by reason" says which.
      - alert: KVClusterUncacheable
        expr: >-
          sum by (deployment) (rate(ray_kvcluster_uncacheable_requests_total[15m]))
          / sum by (deployment) (rate(ray_kvcluster_requests_total[15m])) > 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Over 20% of {{ $labels.deployment }}'s requests cannot be keyed."
          description: The panel "Uncacheable requests by reason" says why.
      - alert: KVClusterLeasesExpiring
        expr: sum by (deployment, shard) (increase(ray_kvcluster_expired_leases_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Readers of {{ $labels.deployment }}/{{ $labels.shard }} outlast their leases."
          description: An engine or a peer stalls for longer than timeouts.lease_s.
      - alert: KVClusterDiskFailed
        expr: max by (deployment, shard) (ray_kvcluster_disk_state{state="failed"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}/{{ $labels.shard }} has no disk, and serves from memory."
          description: "`kvcluster doctor` gives the cause."
      - alert: KVClusterDisksWaiting
        expr: sum by (deployment) (ray_kvcluster_disk_state{state="waiting"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of {{ $labels.deployment }}'s disks wait for others that have not returned."
          description: Start the missing nodes. After timeouts.disk_wait_s the waiting disks start empty.
      - alert: KVClusterDiskErrors
        expr: >-
          sum by (deployment, shard) (increase(ray_kvcluster_events_total{
          event=~"damaged_disk_pages|failed_disk_reads|failed_disk_writes"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}/{{ $labels.shard }}'s disk has damaged pages, or fails to read or write."
          description: No damaged page was served. Run `kvcluster doctor`, and check that node's drive.
