# Add this file to `rule_files`. The scrape job's name must start with "sealgate".
groups:
  - name: sealgate-overhead
    rules:
      # Without traffic that the baseline covers, these have no value. `basis` stays on every figure.
      - record: sealgate:overhead:ratio_rate5m
        expr: |
          rate(sealgate_overhead_observed_seconds_total[5m])
            / (rate(sealgate_overhead_expected_seconds_total[5m]) > 0) - 1
      - record: sealgate:overhead:ratio_rate1h
        expr: |
          rate(sealgate_overhead_observed_seconds_total[1h])
            / (rate(sealgate_overhead_expected_seconds_total[1h]) > 0) - 1
      - record: sealgate:overhead_coverage:ratio_rate5m
        expr: |
          sum without (outcome) (rate(sealgate_overhead_requests_total{outcome="covered"}[5m]))
            / (sum without (outcome) (rate(sealgate_overhead_requests_total[5m])) > 0)
      # SGLang makes a series only after its first pass, hence the `or`.
      - record: sealgate:graph_passes:ratio_rate5m
        expr: |
          (
            sum by (job, instance) (rate(sglang:cuda_graph_passes_total{mode=~".+_cuda_graph"}[5m]))
              or 0 * sum by (job, instance) (rate(sglang:cuda_graph_passes_total[5m]))
          ) / (sum by (job, instance) (rate(sglang:cuda_graph_passes_total[5m])) > 0)

      # Set the threshold a little above what `sealgate bench compare` gave for your model.
      - alert: SealgateOverheadHigh
        expr: |
          sealgate:overhead:ratio_rate5m{basis=~"cc|approximate"} > 0.3
            and on (job, instance) sealgate:overhead_coverage:ratio_rate5m >= 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.phase }} takes {{ $value | humanizePercentage }} longer than on the CC-off baseline (basis: {{ $labels.basis }})."
      - alert: SealgateBaselineMismatch
        expr: sealgate_overhead_baseline_difference == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The baseline differs in {{ $labels.field }}, so there is no overhead figure. Record a new one."
      - alert: SealgateBaselineCoversLittle
        expr: sealgate:overhead_coverage:ratio_rate5m < 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The baseline covers less than half of the requests. Record one with more lengths and loads."
      - alert: SealgateTuningMissing
        expr: |
          sealgate_engine_adaptation == 0
            and on (job, instance) sealgate_gpu_cc_mode{mode=~"on|protected-pcie"}
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.adaptation }} is not in force. Run sealgate doctor."

  - name: sealgate-serving
    rules:
      - alert: SealgateDown
        expr: up{job=~"sealgate.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The metrics port does not answer."
      # A first start can take most of an hour with a large model; a refused or failed one has no such excuse.
      - alert: SealgateNotReady
        expr: |
          sealgate_ready == 0 unless on (job, instance) (
            sealgate_boot_stage{stage=~"starting|unsealing|loading|self-test"} == 1
              and on (job, instance) time() - sealgate_process_start_time_seconds < 3600
              unless on (job, instance) sealgate_boot_stage_duration_seconds{stage=~"failed|serving"}
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The server is not serving. Its /readyz says why."
      # The second half is for refusals that came before the first scrape.
      - alert: SealgateAttestationRefused
        expr: |
          increase(sealgate_attestations_total{result=~"not-genuine|not-allowed"}[10m]) > 0
            or (
              sealgate_attestations_total{result=~"not-genuine|not-allowed"} > 0
                and on (job, instance) time() - sealgate_process_start_time_seconds < 600
            )
        labels: {severity: warning}
        annotations:
          summary: "The broker refused an attestation as {{ $labels.result }}. sealgate_failed_checks_total names the checks."
      # Leases differ in length, so this asks for little time left and a renewal that has failed.
      - alert: SealgateLeaseRunningOut
        expr: |
          sealgate_lease_remaining_seconds > 0 < 3600
            and on (job, instance) increase(sealgate_attestations_total{result!="granted"}[2m]) > 0
            unless on (job, instance) increase(sealgate_attestations_total{result="granted"}[2m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Renewals fail, and serving stops in {{ $value | humanizeDuration }}."
      - alert: SealgateFirmwareGraceEnding
        expr: sealgate_firmware_grace_remaining_seconds < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "This machine's firmware is outdated, and the policy refuses it in {{ $value | humanizeDuration }}."
      - alert: SealgateApiKeysStale
        expr: sealgate_api_keys_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The API key file cannot be used, so older keys are still in force."
      - alert: SealgateNotConfidential
        expr: sealgate_baseline_server == 1 or sealgate_simulated == 1
        labels: {severity: warning}
        annotations:
          summary: "This is a baseline or a simulation. Send it nothing secret."

  - name: sealgate-broker
    rules:
      - alert: SealgateBrokerProblem
        expr: sealgate_broker_problem == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The broker reports the problem {{ $labels.problem }}."
      # An outage of a vendor shows here hours before any lease runs out.
      - alert: SealgateBrokerCannotCheck
        expr: sum without (customer) (increase(sealgate_broker_decisions_total{result="could-not-check"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The broker cannot check some servers, so their leases are not renewed."
      - alert: SealgateBrokerDiskFilling
        expr: predict_linear(sealgate_broker_log_free_bytes[6h], 7 * 86400) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this rate the log's disk is full within a week, and then no key is released."
