{{- define "ullage.name" -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name) }}
{{- fail "The release name also names a Service, so it must start with a letter and have no dots." }}
{{- end }}
{{- ternary .Release.Name (printf "%s-ullage" .Release.Name) (contains "ullage" .Release.Name) -}}
{{- end }}

{{- define "ullage.selector" -}}
app.kubernetes.io/name: ullage
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Ends inside `labels`, so that a resource can add its own. */}}
{{- define "ullage.metadata" -}}
name: {{ include "ullage.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "ullage.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
