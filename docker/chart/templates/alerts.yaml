{{- if .Values.alerts.enabled }}
{{- /* The operator names a ServiceMonitor's job after the Service. */}}
{{- $release := printf "job=%q, namespace=%q" (include "ullage.name" .) .Release.Namespace -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "ullage.metadata" . | nindent 2 }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job="ullage"` $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
