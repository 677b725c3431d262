{{- /*
Kata takes init-data as base64 of gzip, and Helm has neither gzip nor bitwise operators.
So this writes one uncompressed block (RFC 1951, 3.2.4) in a gzip frame (RFC 1952).
*/}}
{{- define "sealgate.gzip" -}}
  {{- $size := len . }}
  {{- if gt $size 65535 }}
    {{- fail (printf "the init-data has %d bytes, and the chart can encode 65535: shorten server.initData.files, or set server.initData.annotation" $size) }}
  {{- end }}
  {{- $length := list (mod $size 256) (div $size 256) }}
  {{- $complement := list (sub 255 (first $length)) (sub 255 (last $length)) }}
  {{- include "sealgate.bytes" (concat (list 0x1f 0x8b 8 0 0 0 0 0 0 0xff 1) $length $complement) }}
  {{- . }}
  {{- include "sealgate.crc32" . }}
  {{- include "sealgate.bytes" (concat $length (list 0 0)) }}
{{- end }}

{{- /* Raw bytes from a list of numbers. printf would write those above 127 as UTF-8. */}}
{{- define "sealgate.bytes" -}}
  {{- $digits := splitList "" "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/" }}
  {{- range . }}
    {{- printf "%s%s==" (index $digits (div . 4)) (index $digits (mul (mod . 4) 16)) | b64dec }}
  {{- end }}
{{- end }}

{{- /* CRC-32, lowest byte first. The register is eight hex digits, and XOR is a table. */}}
{{- define "sealgate.crc32" -}}
  {{- $xor := list }}
  {{- range $a := until 16 }}
    {{- $row := list }}
    {{- range $b := until 16 }}
      {{- $value := 0 }}
      {{- range $bit := list 1 2 4 8 }}
        {{- $value = add $value (mul $bit (mod (add (div $a $bit) (div $b $bit)) 2)) }}
      {{- end }}
      {{- $row = append $row $value }}
    {{- end }}
    {{- $xor = append $xor $row }}
  {{- end }}

  {{- $remainders := list }}
  {{- range $remainder := list 0x00000000 0x1db71064 0x3b6e20c8 0x26d930ac 0x76dc4190 0x6b6b51f4 0x4db26158 0x5005713c 0xedb88320 0xf00f9344 0xd6d6a3e8 0xcb61b38c 0x9b64c2b0 0x86d3d2d4 0xa00ae278 0xbdbdf21c }}
    {{- $digits := list }}
    {{- range until 8 }}
      {{- $digits = append $digits (mod $remainder 16) }}
      {{- $remainder = div $remainder 16 }}
    {{- end }}
    {{- $remainders = append $remainders (append $digits 0) }}
  {{- end }}

  {{- /* By the low and high digit that are shifted out: the rows of $xor that change the register's digits. */}}
  {{- $steps := list }}
  {{- range $first := $remainders }}
    {{- $byHigh := list }}
    {{- range $high := until 16 }}
      {{- $second := index $remainders (index $xor $high (first $first)) }}
      {{- $rows := list }}
      {{- range $at := until 8 }}
        {{- $rows = append $rows (index $xor (index $xor (index $first (add1 $at)) (index $second $at))) }}
      {{- end }}
      {{- $byHigh = append $byHigh $rows }}
    {{- end }}
    {{- $steps = append $steps $byHigh }}
  {{- end }}

  {{- $text := . }}
  {{- $r0 := 15 }}{{ $r1 := 15 }}{{ $r2 := 15 }}{{ $r3 := 15 }}{{ $r4 := 15 }}{{ $r5 := 15 }}{{ $r6 := 15 }}{{ $r7 := 15 }}
  {{- range $at := until (len $text) }}
    {{- $byte := index $text $at }}
    {{- $step := index $steps (index $xor $r0 (mod $byte 16)) (index $xor $r1 (div $byte 16)) }}
    {{- $r0 = index $step 0 $r2 }}{{ $r1 = index $step 1 $r3 }}{{ $r2 = index $step 2 $r4 }}{{ $r3 = index $step 3 $r5 }}
    {{- $r4 = index $step 4 $r6 }}{{ $r5 = index $step 5 $r7 }}{{ $r6 = index $step 6 0 }}{{ $r7 = index $step 7 0 }}
  {{- end }}
  {{- range $pair := list (list $r0 $r1) (list $r2 $r3) (list $r4 $r5) (list $r6 $r7) }}
    {{- include "sealgate.bytes" (list (sub 255 (add (first $pair) (mul 16 (last $pair))))) }}
  {{- end }}
{{- end }}
