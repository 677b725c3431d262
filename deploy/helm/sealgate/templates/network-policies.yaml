{{- $policy := .Values.networkPolicy }}
{{- range $component, $values := pick .Values "server" "broker" }}
{{- if and $policy.enabled $values.enabled }}
{{- $this := list $ $component }}
{{- $ports := list 443 }}
{{- range regexFindAll `https?://[^/"]+` (include (printf "sealgate.%s.toml" $component) $) -1 }}
  {{- $port := regexFind `:[0-9]+$` . | trimPrefix ":" | default (ternary "443" "80" (hasPrefix "https" .)) }}
  {{- $ports = append $ports (atoi $port) }}
{{- end }}
{{- if and (eq $component "server") $.Values.broker.enabled }}
  {{- /* Policies see the pod's port, whatever the service's is. */}}
  {{- $ports = append $ports 8444 }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sealgate.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sealgate.selector" $this | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: api}]
      from: {{ get $policy (printf "%sFrom" $component) | toJson }}
    - ports: [{protocol: TCP, port: metrics}]
      from: {{ toJson $policy.metricsFrom }}
  egress:
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
        {{- range uniq $ports }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- with $policy.extraEgress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
