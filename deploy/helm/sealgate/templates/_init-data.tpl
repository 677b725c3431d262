{{- /* Any change to what these write changes the digest in every owner's policy. */}}

{{- define "sealgate.pins" -}}
  {{- $server := .Values.server }}
  {{- $pins := .Files.Get "files/harmless-settings.yaml" | fromYaml }}
  {{- $unsafe := list }}
  {{- range splitList "\n" (include "sealgate.server.toml" .) }}
    {{- $key := splitList " = " . | first }}
    {{- if not (has $key (concat (list "version" "state_dir") $pins.free_settings $pins.file_settings)) }}
      {{- $unsafe = append $unsafe . }}
    {{- end }}
  {{- end }}
  {{- $_ := set $pins "unsafe_settings" $unsafe }}
  {{- $_ := set $pins "image" (include "sealgate.image" (list . "server")) }}
  {{- $_ := set $pins "image_disk" (not (empty $server.imageDisk)) }}
  {{- $_ := set $pins "command" (include "sealgate.server.command" . | fromJsonArray) }}
  {{- $_ := set $pins "capabilities" (include "sealgate.server.capabilities" . | fromJsonArray) }}
  {{- $_ := set $pins "env" (sortAlpha $server.env) }}
  {{- $_ := set $pins "secret_env" (include "sealgate.server.secretEnv" . | fromJsonArray) }}
  {{- /* An apostrophe could end the TOML string that this goes into. */}}
  {{- toPrettyJson $pins | replace "'" `\u0027` }}
{{- end }}

{{- define "sealgate.initData" -}}
  {{- /* A checkout with CRLF must give the same digest. */}}
  {{- $rules := .Files.Get "files/agent-policy.rego" | replace "\r\n" "\n" }}
  {{- print "version = \"0.1.0\"\nalgorithm = \"sha384\"\n\n[data]\n" }}
  {{- range $name, $text := .Values.server.initData.files }}
    {{- printf "%s = %s\n" (toJson $name) (toJson (replace "\r\n" "\n" $text)) }}
  {{- end }}
  {{- printf "\"policy.rego\" = '''\n%s\npins := %s\n'''\n" $rules (include "sealgate.pins" .) }}
{{- end }}

{{- define "sealgate.initData.annotation" -}}
  {{- with .Values.server.initData.annotation }}
    {{- trim . }}
  {{- else }}
    {{- include "sealgate.gzip" (include "sealgate.initData" .) | b64enc }}
  {{- end }}
{{- end }}
