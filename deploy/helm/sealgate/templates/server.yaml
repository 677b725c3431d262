{{- if .Values.server.enabled }}
{{- include "sealgate.server.check" . }}
{{- $server := .Values.server }}
{{- $this := list . "server" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sealgate.metadata" $this | nindent 2 }}
spec:
  replicas: {{ int $server.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml $server.rollingUpdate | nindent 6 }}
  # Load balancers get time to find a new replica before an old one leaves.
  minReadySeconds: 15
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{- include "sealgate.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sealgate.labels" $this | nindent 8 }}
      annotations:
        io.katacontainers.config.hypervisor.cc_init_data: {{ include "sealgate.initData.annotation" . | quote }}
        {{- with $server.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      runtimeClassName: {{ $server.runtimeClassName | quote }}
      # The last 30 s are for ending the engine and handing the log to the broker.
      terminationGracePeriodSeconds: {{ add $server.gateway.drain_delay $server.gateway.drain_timeout 30 }}
      {{- include "sealgate.pod" $this | nindent 6 }}
      containers:
        - name: server
          image: {{ include "sealgate.image" $this | quote }}
          command: {{ include "sealgate.server.command" . }}
          workingDir: /
          env:
            - name: SERVER_TOML
              value: |- {{- include "sealgate.server.toml" . | replace "$" "$$" | nindent 16 }}
            {{- range $server.env }}
            {{- $variable := splitn "=" 2 . }}
            - name: {{ $variable._0 | quote }}
              value: {{ replace "$" "$$" $variable._1 | toJson }}
            {{- end }}
            {{- range include "sealgate.server.secretEnv" . | fromJsonArray }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ $server.secret | quote }}, key: {{ . }}, optional: true}
            {{- end }}
          ports:
            - {name: api, containerPort: 8443}
            - {name: metrics, containerPort: 9464}
          # /healthz answers in every stage, so waiting for approval or loading a model restarts nothing.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          resources:
            limits:
              cpu: {{ $server.cpu | quote }}
              memory: {{ $server.memory | quote }}
              {{ $server.gpu.resource | quote }}: {{ include "sealgate.server.gpus" . | quote }}
              {{- with $server.gpu.switches }}
              {{ $server.gpu.switchResource | quote }}: {{ . | quote }}
              {{- end }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: {{ include "sealgate.server.capabilities" . }}
          volumeMounts:
            - {name: files, mountPath: /etc/sealgate, readOnly: true}
            - {name: configfs, mountPath: /sys/kernel/config}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /var/lib/sealgate}
            {{- with $server.modelVolume }}
            - name: model
              mountPath: /model
              readOnly: true
              {{- with .subPath }}
              subPath: {{ . | quote }}
              {{- end }}
            {{- end }}
          {{- if $server.imageDisk }}
          volumeDevices:
            - {name: image, devicePath: /dev/trusted_store}
          {{- end }}
      volumes:
        - name: files
          secret: {secretName: {{ $server.secret | quote }}, defaultMode: 256} # 0400: not for the engine's user
        # Kata takes a path below /sys from the guest, and not from the node.
        - name: configfs
          hostPath: {path: /sys/kernel/config}
        {{- range list "shm" "tmp" "state" }}
        - name: {{ . }}
          emptyDir: {medium: Memory}
        {{- end }}
        {{- with $server.modelVolume }}
        - name: model
          persistentVolumeClaim: {claimName: {{ .claimName | quote }}, readOnly: true}
        {{- end }}
        {{- with $server.imageDisk }}
        - name: image
          ephemeral:
            volumeClaimTemplate:
              spec:
                volumeMode: Block
                {{- include "sealgate.claim" . | nindent 16 }}
        {{- end }}
{{- end }}
