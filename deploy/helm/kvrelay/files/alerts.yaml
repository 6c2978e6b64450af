# Prometheus alerts. Each alert has an entry in the runbook of docs/monitoring.md.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayFailovers
        expr: sum by (job) (increase(kvrelay_failovers_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests are being tried again, so workers or transfers are failing.
          runbook_url: docs/monitoring.md#kvrelayfailovers
      - alert: KvrelayChecksumMismatch
        expr: max by (job, address) (increase(kvrelay_worker_checksum_mismatches_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.address }} has received KV that differed from what was sent."
          runbook_url: docs/monitoring.md#kvrelaychecksummismatch
      - alert: KvrelayPrefillOnDecode
        expr: sum by (job) (increase(kvrelay_prefill_fallbacks_total[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Decode workers are doing the prefill workers' job.
          runbook_url: docs/monitoring.md#kvrelayprefillondecode
      - alert: KvrelayOldQuarantine
        expr: max by (job, address) (kvrelay_worker_oldest_quarantine_seconds) > 120
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} cannot get pages back that a write could still reach."
          runbook_url: docs/monitoring.md#kvrelayoldquarantine
      - alert: KvrelayWorkerDown
        expr: min by (job, role, address) (kvrelay_worker_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A router cannot use the {{ $labels.role }} worker at {{ $labels.address }}."
          runbook_url: docs/monitoring.md#kvrelayworkerdown
      - alert: KvrelayRoleDown
        expr: min by (job, role) (kvrelay_workers_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A router has no {{ $labels.role }} worker."
          runbook_url: docs/monitoring.md#kvrelayroledown
      - alert: KvrelayRouterDown
        expr: up == 0 and on (job) last_over_time(kvrelay_requests_in_flight[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The router at {{ $labels.instance }} cannot be scraped."
          runbook_url: docs/monitoring.md#kvrelayrouterdown
      - alert: KvrelayRequestsFailing
        expr: sum by (job, status) (increase(kvrelay_requests_total{status=~"429|5..", team_limit=""}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Clients are getting the status {{ $labels.status }}."
          runbook_url: docs/monitoring.md#kvrelayrequestsfailing
      - alert: KvrelayApiKeysFileBroken
        expr: max by (job) (kvrelay_api_keys_file_broken) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The file of API keys is broken, so its last good version is still in force.
          runbook_url: docs/monitoring.md#kvrelayapikeysfilebroken
