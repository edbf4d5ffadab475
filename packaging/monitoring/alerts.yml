# Prometheus rules for `keel metrics`, with or without --host. docs/metrics.md says what to do about each.
groups:
  - name: keel
    rules:
      - alert: KeelNicFlapping
        # Three faults. increase() extrapolates, so it gives no whole numbers. Those around a drain are the repair's, or were mended.
        expr: >-
          (sum without (cause) (increase(keel_nic_faults_total[1h])) > 2.5
            unless ignoring (reason) max_over_time(keel_nic_degraded{reason="drained"}[1h]))
          or max without (reason) (keel_nic_degraded{reason="flapping"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} keeps faulting: check its cable, optic and switch port"

      - alert: KeelOnStandby
        expr: >-
          keel_nic_displaced_connections > 0
          unless ignoring (reason) keel_nic_degraded{reason="drained"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} connections have left {{ $labels.nic }} on {{ $labels.instance }} for a standby"

      - alert: KeelOnStandbyAfterSilentLoss
        expr: keel_degraded_connections{end="path"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} connections on {{ $labels.instance }} have left a path whose ports are up"

      - alert: KeelSlowNic
        # Keel has measured it, or the link has trained at less than it had.
        expr: >-
          max without (reason) (keel_nic_degraded{reason=~"slow|lossy"})
          or (keel_port_speed_bytes_per_second < max_over_time((keel_port_speed_bytes_per_second and keel_port_up == 1)[1d:1m])
              and keel_port_up == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} is slow or loses packets"

      - alert: KeelJobStuck
        expr: max without (version) (keel_job_longest_wait_seconds) > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} has waited on {{ $labels.instance }} for over 5 minutes: run keel why"

      - alert: KeelProcessNotAnswering
        expr: sum without (state) (keel_processes{state=~"stopped|silent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} processes on {{ $labels.instance }} are stopped or stuck: run keel status"

      - alert: KeelDrainNode
        # Ten faults, a port that stays down, or lasting trouble. A port with no cable has neither faulted nor been up.
        expr: >-
          (sum without (cause) (increase(keel_nic_faults_total[6h])) > 9.5
            unless ignoring (reason) max_over_time(keel_nic_degraded{reason="drained"}[6h]))
          or (keel_port_up == 0
            and (sum without (cause) (keel_nic_faults_total) > 0 or max_over_time(keel_port_up[1d]) == 1)
            unless ignoring (reason) keel_nic_degraded{reason="drained"})
          or max without (reason) (keel_nic_degraded{reason=~"slow|lossy|flapping"})
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Drain {{ $labels.instance }}, and repair {{ $labels.nic }}"
