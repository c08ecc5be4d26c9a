apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "grpo.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "grpo.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "grpo.name" . }}-lease
  namespace: {{ .Release.Namespace }}
  labels: {{- include "grpo.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "grpo.name" . }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "grpo.name" . }}-lease
  namespace: {{ .Release.Namespace }}
  labels: {{- include "grpo.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "grpo.name" . }}-lease
subjects:
  - kind: ServiceAccount
    name: {{ include "grpo.name" . }}
    namespace: {{ .Release.Namespace }}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := $namespace | empty | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "grpo.clusterName" $ }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "grpo.labels" $ | nindent 4 }}
rules: {{- include "grpo.rules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "grpo.clusterName" $ }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "grpo.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "grpo.clusterName" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "grpo.name" $ }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- if .Values.rbac.aggregate }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "grpo.clusterName" $ }}:{{ $role }}
  labels: {{- include "grpo.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [grpo-operator.dev]
    resources: [grporuns, grposweeps, retrieverruns, sftruns]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
