# promtool test rules sealgate.rules.test.yml
rule_files: [sealgate.rules.yml]
evaluation_interval: 1m
tests:
  - name: only a well-covered measurement of CC raises the overhead alert
    interval: 1m
    input_series:
      - {series: 'sealgate_overhead_observed_seconds_total{instance="cc",phase="ttft",basis="cc"}', values: 0+90x70}
      - {series: 'sealgate_overhead_expected_seconds_total{instance="cc",phase="ttft",basis="cc"}', values: 0+60x70}
      - {series: 'sealgate_overhead_observed_seconds_total{instance="cc",phase="decode",basis="cc"}', values: 0+75x70}
      - {series: 'sealgate_overhead_expected_seconds_total{instance="cc",phase="decode",basis="cc"}', values: 0+60x70}
      - {series: 'sealgate_overhead_requests_total{instance="cc",outcome="covered"}', values: 0+60x70}
      - {series: 'sealgate_overhead_observed_seconds_total{instance="demo",phase="ttft",basis="simulated"}', values: 0+90x70}
      - {series: 'sealgate_overhead_expected_seconds_total{instance="demo",phase="ttft",basis="simulated"}', values: 0+60x70}
      - {series: 'sealgate_overhead_requests_total{instance="demo",outcome="covered"}', values: 0+60x70}
      - {series: 'sealgate_overhead_observed_seconds_total{instance="thin",phase="ttft",basis="cc"}', values: 0+90x70}
      - {series: 'sealgate_overhead_expected_seconds_total{instance="thin",phase="ttft",basis="cc"}', values: 0+60x70}
      - {series: 'sealgate_overhead_requests_total{instance="thin",outcome="covered"}', values: 0+60x70}
      - {series: 'sealgate_overhead_requests_total{instance="thin",outcome="out-of-range"}', values: 0+180x70}
    alert_rule_test:
      - {eval_time: 10m, alertname: SealgateOverheadHigh, exp_alerts: []}
      - eval_time: 20m
        alertname: SealgateOverheadHigh
        exp_alerts:
          - exp_labels: {instance: cc, phase: ttft, basis: cc, severity: warning}
            exp_annotations: {summary: "ttft takes 50% longer than on the CC-off baseline (basis: cc)."}
      - eval_time: 65m
        alertname: SealgateBaselineCoversLittle
        exp_alerts:
          - exp_labels: {instance: thin, severity: info}
            exp_annotations: {summary: "The baseline covers less than half of the requests. Record one with more lengths and loads."}
    promql_expr_test:
      - expr: sealgate:overhead:ratio_rate1h{phase="decode"}
        eval_time: 65m
        exp_samples: [{labels: 'sealgate:overhead:ratio_rate1h{instance="cc",phase="decode",basis="cc"}', value: 0.25}]

  - name: an idle server has no figure, and eager passes alone are a share of zero
    interval: 1m
    input_series:
      - {series: 'sealgate_overhead_observed_seconds_total{phase="ttft",basis="cc"}', values: 90x10}
      - {series: 'sealgate_overhead_expected_seconds_total{phase="ttft",basis="cc"}', values: 60x10}
      - {series: 'sealgate_overhead_requests_total{outcome="covered"}', values: 5x10}
      - {series: 'sglang:cuda_graph_passes_total{instance="eager",mode="prefill_none"}', values: 0+60x10}
      - {series: 'sglang:cuda_graph_passes_total{instance="mixed",mode="prefill_none"}', values: 0+60x10}
      - {series: 'sglang:cuda_graph_passes_total{instance="mixed",mode="decode_cuda_graph"}', values: 0+180x10}
    promql_expr_test:
      - {expr: "sealgate:overhead:ratio_rate5m or sealgate:overhead_coverage:ratio_rate5m", eval_time: 10m, exp_samples: []}
      - expr: sealgate:graph_passes:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'sealgate:graph_passes:ratio_rate5m{instance="eager"}', value: 0}
          - {labels: 'sealgate:graph_passes:ratio_rate5m{instance="mixed"}', value: 0.75}

  - name: the set-up
    interval: 1m
    input_series:
      - {series: 'sealgate_overhead_baseline_difference{instance="a",field="driver"}', values: 1x20}
      - {series: 'sealgate_engine_adaptation{instance="a",adaptation="piecewise_graphs"}', values: 0x20}
      - {series: 'sealgate_engine_adaptation{instance="a",adaptation="no_multicast"}', values: 1x20}
      - {series: 'sealgate_gpu_cc_mode{instance="a",gpu="0",mode="on"}', values: 1x20}
      - {series: 'sealgate_simulated{instance="a"}', values: 0x20}
      - {series: 'sealgate_engine_adaptation{instance="b",adaptation="cc_copy_worker"}', values: 0x20}
      - {series: 'sealgate_gpu_cc_mode{instance="b",gpu="0",mode="off"}', values: 1x20}
      - {series: 'sealgate_baseline_server{instance="b"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SealgateBaselineMismatch
        exp_alerts:
          - exp_labels: {instance: a, field: driver, severity: info}
            exp_annotations: {summary: "The baseline differs in driver, so there is no overhead figure. Record a new one."}
      - eval_time: 20m
        alertname: SealgateTuningMissing
        exp_alerts:
          - exp_labels: {instance: a, adaptation: piecewise_graphs, severity: info}
            exp_annotations: {summary: "piecewise_graphs is not in force. Run sealgate doctor."}
      - eval_time: 1m
        alertname: SealgateNotConfidential
        exp_alerts:
          - exp_labels: {instance: b, severity: warning}
            exp_annotations: {summary: "This is a baseline or a simulation. Send it nothing secret."}

  - name: only a first start may take long
    interval: 1m
    input_series:
      - {series: 'up{job="sealgate",instance="gone"}', values: 0x10}
      - {series: 'up{job="other",instance="gone"}', values: 0x10}
      - {series: 'sealgate_ready{instance="loading"}', values: 0x10}
      - {series: 'sealgate_boot_stage{instance="loading",stage="loading"}', values: 1x10}
      - {series: 'sealgate_process_start_time_seconds{instance="loading"}', values: 0x10}
      - {series: 'sealgate_ready{instance="crashing"}', values: 0x10}
      - {series: 'sealgate_boot_stage{instance="crashing",stage="loading"}', values: 1x10}
      - {series: 'sealgate_boot_stage_duration_seconds{instance="crashing",stage="failed"}', values: 2x10}
      - {series: 'sealgate_process_start_time_seconds{instance="crashing"}', values: 0x10}
      - {series: 'sealgate_ready{instance="serving"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: SealgateNotReady
        exp_alerts:
          - exp_labels: {instance: crashing, severity: critical}
            exp_annotations: {summary: "The server is not serving. Its /readyz says why."}
      - eval_time: 10m
        alertname: SealgateDown
        exp_alerts:
          - exp_labels: {job: sealgate, instance: gone, severity: critical}
            exp_annotations: {summary: "The metrics port does not answer."}

  - name: refusals and leases
    interval: 1m
    input_series:
      - {series: 'sealgate_attestations_total{instance="refused",result="not-allowed"}', values: 1x30}
      - {series: 'sealgate_process_start_time_seconds{instance="refused"}', values: 0x30}
      - {series: 'sealgate_attestations_total{instance="later",result="not-genuine"}', values: 0x20 1x9}
      - {series: 'sealgate_attestations_total{instance="cut-off",result="could-not-check"}', values: 0+2x30}
      - {series: 'sealgate_lease_remaining_seconds{instance="cut-off"}', values: 900-60x15}
      - {series: 'sealgate_attestations_total{instance="short",result="granted"}', values: 0+1x30}
      - {series: 'sealgate_attestations_total{instance="short",result="could-not-check"}', values: 0+1x30}
      - {series: 'sealgate_lease_remaining_seconds{instance="short"}', values: 120x30}
    alert_rule_test:
      - eval_time: 5m
        alertname: SealgateAttestationRefused
        exp_alerts:
          - exp_labels: {instance: refused, result: not-allowed, severity: warning}
            exp_annotations: {summary: "The broker refused an attestation as not-allowed. sealgate_failed_checks_total names the checks."}
      - eval_time: 25m
        alertname: SealgateAttestationRefused
        exp_alerts:
          - exp_labels: {instance: later, result: not-genuine, severity: warning}
            exp_annotations: {summary: "The broker refused an attestation as not-genuine. sealgate_failed_checks_total names the checks."}
      - eval_time: 5m
        alertname: SealgateLeaseRunningOut
        exp_alerts:
          - exp_labels: {instance: cut-off, severity: critical}
            exp_annotations: {summary: "Renewals fail, and serving stops in 10m 0s."}

  - name: firmware and API keys
    interval: 1m
    input_series:
      - {series: 'sealgate_firmware_grace_remaining_seconds{instance="soon"}', values: 864000x10}
      - {series: 'sealgate_firmware_grace_remaining_seconds{instance="later"}', values: 2000000x10}
      - {series: 'sealgate_api_keys_stale{instance="broken"}', values: 1x10}
      - {series: 'sealgate_api_keys_stale{instance="being-saved"}', values: 0x9 1}
    alert_rule_test:
      - eval_time: 10m
        alertname: SealgateFirmwareGraceEnding
        exp_alerts:
          - exp_labels: {instance: soon, severity: warning}
            exp_annotations: {summary: "This machine's firmware is outdated, and the policy refuses it in 10d 0h 0m 0s."}
      - eval_time: 10m
        alertname: SealgateApiKeysStale
        exp_alerts:
          - exp_labels: {instance: broken, severity: warning}
            exp_annotations: {summary: "The API key file cannot be used, so older keys are still in force."}

  - name: brokers
    interval: 1m
    input_series:
      - {series: 'sealgate_broker_problem{instance="a",problem="key-store"}', values: 1x90}
      - {series: 'sealgate_broker_problem{instance="a",problem="policy"}', values: 0x90}
      - {series: 'sealgate_broker_decisions_total{instance="outage",customer="c",result="could-not-check"}', values: 0+2x90}
      - {series: 'sealgate_broker_decisions_total{instance="blip",customer="c",result="could-not-check"}', values: 0x80 3x9}
      - {series: 'sealgate_broker_log_free_bytes{instance="filling"}', values: 5000-1x90}
      - {series: 'sealgate_broker_log_free_bytes{instance="roomy"}', values: 50000-1x90}
    alert_rule_test:
      - eval_time: 90m
        alertname: SealgateBrokerProblem
        exp_alerts:
          - exp_labels: {instance: a, problem: key-store, severity: critical}
            exp_annotations: {summary: "The broker reports the problem key-store."}
      - eval_time: 83m
        alertname: SealgateBrokerCannotCheck
        exp_alerts:
          - exp_labels: {instance: outage, result: could-not-check, severity: warning}
            exp_annotations: {summary: "The broker cannot check some servers, so their leases are not renewed."}
      - eval_time: 90m
        alertname: SealgateBrokerDiskFilling
        exp_alerts:
          - exp_labels: {instance: filling, severity: warning}
            exp_annotations: {summary: "At this rate the log's disk is full within a week, and then no key is released."}
