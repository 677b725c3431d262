{{- if not (or .Values.server.enabled .Values.broker.enabled) }}
  {{- fail "neither server.enabled nor broker.enabled is set" }}
{{- end }}
{{- range $component, $values := pick .Values "server" "broker" }}
{{- if $values.enabled }}
{{- $this := list $ $component }}
---
# Plain TCP: TLS ends in the pod.
apiVersion: v1
kind: Service
metadata: {{- include "sealgate.metadata" $this | nindent 2 }}
  {{- with $values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "sealgate.selector" $this | nindent 4 }}
  ports:
    - {name: tcp-api, protocol: TCP, port: {{ int $values.service.port }}, targetPort: api}
---
# Apart from the other, so that no load balancer gets the metrics. A pod that is not ready is scraped too.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sealgate.name" $this }}-pods
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "sealgate.labels" $this | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "sealgate.selector" $this | nindent 4 }}
  ports:
    - {name: metrics, protocol: TCP, port: 9464, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sealgate.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  # A pod that waits for approval must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "sealgate.selector" $this | nindent 6 }}
{{- end }}
{{- end }}
