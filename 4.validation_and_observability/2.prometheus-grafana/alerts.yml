# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0

groups:
  - name: seatrial
    rules:
      - alert: SeatrialStalled
        expr: time() - seatrial_last_update_timestamp_seconds > 300 and seatrial_running == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has logged no step for 5 minutes"

      # Only NaN differs from itself. The run ends at once, so look back a little.
      - alert: SeatrialNaN
        expr: last_over_time(seatrial_loss[10m]) != last_over_time(seatrial_loss[10m])
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has a NaN loss"

      # Ranks in lockstep all take equally long. What shows is the one that holds the others up.
      - alert: SeatrialStraggler
        expr: >-
          (seatrial_rank_data_seconds - on (case, run) group_left () min by (case, run) (seatrial_rank_data_seconds))
          / seatrial_rank_step_seconds > 0.25 and on (case, run) seatrial_running == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "rank {{ $labels.rank }} on {{ $labels.host }} holds up {{ $labels.run }}"

      # The same few products, timed on each device alone. One reading is noisy, so it takes their median.
      - alert: SeatrialSlowDevice
        expr: >-
          quantile_over_time(0.5, seatrial_rank_probe_seconds[5m]) / on (case, run) group_left ()
          quantile by (case, run) (0.25, quantile_over_time(0.5, seatrial_rank_probe_seconds[5m])) > 1.2
          and on (case, run) seatrial_running == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "the device of rank {{ $labels.rank }} on {{ $labels.host }} holds up {{ $labels.run }}"

      # A healthy port under load loses a few packets, and counts no error.
      - alert: SeatrialPortTrouble
        expr: >-
          delta(seatrial_port_errors[10m]) > 0 or delta(seatrial_port_losses[10m]) > 1000
          or delta(seatrial_ports_up[10m]) < 0
        labels: {severity: warning}
        annotations:
          summary: "a fast port of {{ $labels.host }} counts errors, loses packets or went down"

      - alert: SeatrialThroughputDrop
        expr: >-
          avg_over_time(seatrial_samples_per_second[5m])
          < 0.8 * quantile_over_time(0.5, seatrial_samples_per_second[1h] offset 5m)
          and seatrial_running == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is over 20% slower than in the last hour"

      # The rest are of `accept` and `doctor`, with --metrics_textfile.
      - alert: SeatrialHostFailed
        expr: seatrial_check_host_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} has failed seatrial {{ $labels.command }}"

      - alert: SeatrialClusterFailed
        expr: seatrial_check_failed == 1 unless ignoring (host) max without (host) (seatrial_check_host_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: "seatrial {{ $labels.command }} has failed, and names no host"

      - alert: SeatrialCheckOverdue
        expr: time() - seatrial_check_timestamp_seconds > 8 * 86400
        labels: {severity: warning}
        annotations:
          summary: "seatrial {{ $labels.command }} has not run for 8 days"
