# Each rule first drops the labels of the operator's pod, so that a change of leader neither ends nor doubles it.
groups:
  - name: grpo-operator
    rules:
      - alert: GRPORunStalled
        expr: max by (namespace, kind, run) (grpo_run_stalled) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} has stopped doing work."
          runbook: docs/guides/monitoring.md#grporunstalled
      - alert: GRPORunRestartingOften
        expr: delta((max by (namespace, kind, run) (grpo_run_restarts_total))[1h:1m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} has restarted 3 times or more in an hour."
          runbook: docs/guides/monitoring.md#grporunrestartingoften
      - alert: GRPORunFailed
        expr: max by (namespace, kind, run) (grpo_run_phase{phase="Failed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} has failed."
          runbook: docs/guides/monitoring.md#grporunfailed
      - alert: GRPORunDiverged
        expr: max by (namespace, kind, run) (grpo_run_finding{reason="Diverged"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} has diverged."
          runbook: docs/guides/monitoring.md#grporundiverged
      - alert: GRPORunNotLearning
        expr: >-
          max by (namespace, kind, run, reason)
          (grpo_run_finding{reason=~"Diverged|Collapsed|NoSignal|NotImproving|RewardHacking|NoUpdates"}) == 1
          and on (namespace, kind, run) grpo_run_phase{phase="Running"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} is not learning: {{ $labels.reason }}."
          runbook: docs/guides/monitoring.md#grporunnotlearning
      - alert: GRPOSandboxErrors
        expr: max by (namespace, kind, run) (grpo_run_waiting_for_grader + grpo_run_grading_outages) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The sandbox of {{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} fails to grade programs."
          runbook: docs/guides/monitoring.md#grposandboxerrors
      - alert: GRPORunHasNoSamplers
        expr: max by (namespace, kind, run) (grpo_run_waiting_for_samplers) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} holds its trainers, and has no server to sample from."
          runbook: docs/guides/monitoring.md#grporunhasnosamplers
      - alert: GRPORunWaitsForStorage
        expr: max by (namespace, kind, run) (grpo_run_waiting_for_storage) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} holds its trainers, and its object storage does not answer."
          runbook: docs/guides/monitoring.md#grporunwaitsforstorage
      - alert: GRPOUploadsFailing
        expr: max by (namespace, kind, run) (grpo_run_upload_failing) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.run }} cannot publish, and its exports pile up."
          runbook: docs/guides/monitoring.md#grpouploadsfailing
      - alert: GRPOOperatorAbsent
        expr: absent(grpo_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of grpo-operator is working, so no run is restarted or watched.
          runbook: docs/guides/monitoring.md#grpooperatorabsent
