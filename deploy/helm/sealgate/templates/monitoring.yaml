{{- $monitoring := .Values.monitoring }}
{{- range $component, $values := pick .Values "server" "broker" }}
{{- if and $monitoring.serviceMonitor $values.enabled }}
{{- $this := list $ $component }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "sealgate.metadata" $this | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "sealgate.selector" $this | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
      # Sealgate's rules look for jobs whose names start with "sealgate".
      relabelings:
        - {action: replace, targetLabel: job, replacement: sealgate-{{ $component }}}
{{- end }}
{{- end }}
{{- with $monitoring.rules }}
{{- $groups := (fromYaml .).groups }}
{{- if not $groups }}
  {{- fail "monitoring.rules must be the text of a Prometheus rule file: give it with --set-file" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "sealgate.metadata" (list $ "rules") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
