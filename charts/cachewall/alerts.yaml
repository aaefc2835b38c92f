groups:
  - name: cachewall
    rules:
      - alert: CachewallLeak
        expr: >-
          max by (kind) (cachewall_incidents{OWN, kind=~"canary_crossed|foreign_canary|short_prompt_count|boundary"}) > 0
          unless max by (kind) (cachewall_incidents_unresolved{OWN}) == 0
        labels: {severity: critical}
        annotations: {summary: "An upstream may have mixed up tenants' text ({{ $labels.kind }}). Run: cachewall incidents"}
      - alert: CachewallWallWeakened
        expr: >-
          max by (kind) (cachewall_incidents{OWN, kind=~"broken_.*|short_pool|silent_truncation|known_fault|unread_workers|overruns"}) > 0
          unless max by (kind) (cachewall_incidents_unresolved{OWN}) == 0
        labels: {severity: warning}
        annotations: {summary: "A probe or the hold has a finding ({{ $labels.kind }}). Run: cachewall incidents"}
      - alert: CachewallTenantExposed
        expr: count by (model) (max by (tenant, model) (cachewall_isolation{OWN, level="exposed"})) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Tenants on {{ $labels.model }} are neither proven apart nor held ({{ $value }}). Run: cachewall check"}
      - alert: CachewallReplicaQuarantined
        expr: max by (replica) (cachewall_replica_quarantined{OWN}) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.replica }} is in quarantine."}
      - alert: CachewallReplicaDown
        expr: max by (replica) (cachewall_replica_up{OWN}) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.replica }} fails its health checks."}
      - alert: CachewallStateDown
        expr: min(cachewall_state_up{OWN}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The state store is down, so limits are per pod and usage is waiting."}
      - alert: CachewallConfigInvalid
        expr: min(cachewall_config_valid{OWN}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A file or a managed tenant is not in force as it is written. See the console or the log."}
      - alert: CachewallPolicyBroken
        expr: max by (tenant) (cachewall_policy_broken{OWN}) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The policy of {{ $labels.tenant }} is broken, so a key that its file has revoked may still work."}
      - alert: CachewallUpstreamErrors
        expr: >-
          sum by (model) (rate(cachewall_requests_total{OWN, outcome=~"upstream_.*"}[5m]))
          / sum by (model) (rate(cachewall_requests_total{OWN}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More than 5% of requests for {{ $labels.model }} fail upstream."}
