# For `promtool test rules`.
rule_files: [../../../../packaging/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: three faults of any causes in an hour are flapping, and two, or a reboot, are not
    interval: 1m
    input_series:
      - {series: 'keel_nic_faults_total{instance="a", nic="thrice", cause="port_down"}', values: '0x10 1x5 2x90'}
      - {series: 'keel_nic_faults_total{instance="a", nic="thrice", cause="device_error"}', values: '0x20 1x90'}
      - {series: 'keel_nic_faults_total{instance="a", nic="twice", cause="port_down"}', values: '0x10 1x5 2x90'}
      - {series: 'keel_nic_faults_total{instance="a", nic="rebooted", cause="port_down"}', values: '40x10 0x90'}
      - {series: 'keel_nic_degraded{instance="a", nic="penalised", reason="flapping"}', values: '_x25 1x10 stale'}
    alert_rule_test:
      - {eval_time: 20m, alertname: KeelNicFlapping}
      - eval_time: 30m
        alertname: KeelNicFlapping
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, nic: thrice}
            exp_annotations: {summary: 'thrice on a keeps faulting: check its cable, optic and switch port'}
          - exp_labels: {severity: warning, instance: a, nic: penalised}
            exp_annotations: {summary: 'penalised on a keeps faulting: check its cable, optic and switch port'}
      - {eval_time: 100m, alertname: KeelNicFlapping}

  - name: a standby alerts once it lasts, unless the NIC was drained
    interval: 1m
    input_series:
      - {series: 'keel_nic_displaced_connections{instance="a", nic="down"}', values: '0 12x10 0x5'}
      - {series: 'keel_nic_degraded{instance="a", nic="down", reason="port_down"}', values: '_ 1x10 stale'}
      - {series: 'keel_nic_displaced_connections{instance="a", nic="brief"}', values: '0 12 12 0x10'}
      - {series: 'keel_nic_displaced_connections{instance="a", nic="drained"}', values: '12x15'}
      - {series: 'keel_nic_degraded{instance="a", nic="drained", reason="drained"}', values: '1x15'}
      - {series: 'keel_degraded_connections{instance="a", end="path"}', values: '0 3x10'}
      - {series: 'keel_degraded_connections{instance="b", end="peer"}', values: '0 3x10'}
    alert_rule_test:
      - {eval_time: 2m, alertname: KeelOnStandby}
      - eval_time: 8m
        alertname: KeelOnStandby
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, nic: down}
            exp_annotations: {summary: '12 connections have left down on a for a standby'}
      - {eval_time: 14m, alertname: KeelOnStandby}
      - eval_time: 8m
        alertname: KeelOnStandbyAfterSilentLoss
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, end: path}
            exp_annotations: {summary: '3 connections on a have left a path whose ports are up'}

  - name: a NIC is slow if Keel says so or its link has lost speed, but not while it is down or was always slower
    interval: 1m
    input_series:
      - {series: 'keel_nic_degraded{instance="a", nic="lossy", reason="lossy"}', values: '1x30'}
      - {series: 'keel_nic_degraded{instance="a", nic="slow", reason="slow"}', values: '1x30'}
      - {series: 'keel_nic_degraded{instance="a", nic="down", reason="port_down"}', values: '1x30'}
      - {series: 'keel_port_speed_bytes_per_second{instance="a", nic="retrained"}', values: '50x3 25x30'}
      - {series: 'keel_port_up{instance="a", nic="retrained"}', values: '1x30'}
      - {series: 'keel_port_speed_bytes_per_second{instance="a", nic="down"}', values: '50x3 1x30'}
      - {series: 'keel_port_up{instance="a", nic="down"}', values: '1x3 0x30'}
      - {series: 'keel_port_speed_bytes_per_second{instance="a", nic="front"}', values: '5x3 3x30'}
      - {series: 'keel_port_up{instance="a", nic="front"}', values: '0x3 1x30'}
    alert_rule_test:
      - {eval_time: 3m, alertname: KeelSlowNic}
      - eval_time: 12m
        alertname: KeelSlowNic
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, nic: lossy}
            exp_annotations: {summary: 'lossy on a is slow or loses packets'}
          - exp_labels: {severity: warning, instance: a, nic: slow}
            exp_annotations: {summary: 'slow on a is slow or loses packets'}
          - exp_labels: {severity: warning, instance: a, nic: retrained}
            exp_annotations: {summary: 'retrained on a is slow or loses packets'}

  - name: a job is stuck after five minutes without progress
    interval: 1m
    input_series:
      - {series: 'keel_job_longest_wait_seconds{instance="a", job_id="7", version="1"}', values: '0+60x20'}
      - {series: 'keel_job_longest_wait_seconds{instance="a", job_id="8", version="1"}', values: '0+60x4 0+60x4 0+60x4'}
      - {series: 'keel_processes{instance="a", state="stopped"}', values: '1x20'}
      - {series: 'keel_processes{instance="b", state="answering"}', values: '8x20'}
    alert_rule_test:
      - {eval_time: 5m, alertname: KeelJobStuck}
      - eval_time: 9m
        alertname: KeelJobStuck
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job_id: "7"}
            exp_annotations: {summary: 'Job 7 has waited on a for over 5 minutes: run keel why'}
      - eval_time: 9m
        alertname: KeelProcessNotAnswering
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: '1 processes on a are stopped or stuck: run keel status'}

  - name: a node is drained for many faults, a dead port or lasting trouble, but not for a port with no cable
    interval: 1m
    input_series:
      - {series: 'keel_nic_faults_total{instance="a", nic="many", cause="port_down"}', values: '0+1x12 12x40'}
      - {series: 'keel_nic_faults_total{instance="a", nic="few", cause="port_down"}', values: '0+1x4 4x40'}
      - {series: 'keel_port_up{instance="a", nic="few"}', values: '1x40'}
      - {series: 'keel_nic_faults_total{instance="a", nic="dead", cause="port_down"}', values: '0 1x40'}
      - {series: 'keel_port_up{instance="a", nic="dead"}', values: '1 0x40'}
      - {series: 'keel_nic_faults_total{instance="a", nic="spare", cause="port_down"}', values: '0x40'}
      - {series: 'keel_port_up{instance="a", nic="spare"}', values: '0x40'}
      - {series: 'keel_nic_degraded{instance="a", nic="lossy", reason="lossy"}', values: '1x40'}
      - {series: 'keel_nic_degraded{instance="a", nic="drained", reason="drained"}', values: '1x40'}
    alert_rule_test:
      - {eval_time: 10m, alertname: KeelDrainNode}
      - eval_time: 30m
        alertname: KeelDrainNode
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, nic: many}
            exp_annotations: {summary: 'Drain a, and repair many'}
          - exp_labels: {severity: critical, instance: a, nic: dead}
            exp_annotations: {summary: 'Drain a, and repair dead'}
          - exp_labels: {severity: critical, instance: a, nic: lossy}
            exp_annotations: {summary: 'Drain a, and repair lossy'}

  - name: a cable that dies while no job runs drains the node
    interval: 1m
    input_series:
      - {series: 'keel_port_up{instance="a", nic="idle"}', values: '1x5 0x40'}
    alert_rule_test:
      - eval_time: 30m
        alertname: KeelDrainNode
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, nic: idle}
            exp_annotations: {summary: 'Drain a, and repair idle'}

  - name: the repair of a drained NIC raises nothing, then or after the undrain, unless its port stays down
    interval: 1m
    input_series:
      - {series: 'keel_nic_faults_total{instance="a", nic="mended", cause="port_down"}', values: '0+1x12 12x60'}
      - {series: 'keel_port_up{instance="a", nic="mended"}', values: '1 0x30 1x40'}
      - {series: 'keel_nic_degraded{instance="a", nic="mended", reason="drained"}', values: '1x35 stale'}
      - {series: 'keel_port_up{instance="a", nic="dead"}', values: '1 0x70'}
      - {series: 'keel_nic_degraded{instance="a", nic="dead", reason="drained"}', values: '1x35 stale'}
    alert_rule_test:
      - {eval_time: 30m, alertname: KeelNicFlapping}
      - {eval_time: 30m, alertname: KeelDrainNode}
      - {eval_time: 55m, alertname: KeelNicFlapping}
      - eval_time: 55m
        alertname: KeelDrainNode
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, nic: dead}
            exp_annotations: {summary: 'Drain a, and repair dead'}
