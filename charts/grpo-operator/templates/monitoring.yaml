apiVersion: v1
kind: Service
metadata:
  name: {{ include "grpo.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "grpo.labels" . | nindent 4 }}
spec:
  # Each replica is scraped by itself, since only the leader has the runs.
  clusterIP: None
  selector: {{- include "grpo.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
{{- $labels := merge (include "grpo.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "grpo.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "grpo.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      # `namespace` is the run's, not the operator's.
      honorLabels: true
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "grpo.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "grpo.name" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "grpo.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  grpo-runs.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
