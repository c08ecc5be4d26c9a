{{- define "grpo.name" -}}
{{ (contains .Chart.Name .Release.Name) | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 55 | trimSuffix "-" }}
{{- end }}

{{/* For cluster-wide objects, which releases of one name in two namespaces would fight over. */}}
{{- define "grpo.clusterName" -}}
{{ include "grpo.name" . }}:{{ .Release.Namespace }}
{{- end }}

{{- define "grpo.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "grpo.labels" -}}
{{ include "grpo.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ KEY-IN-images NAME). */}}
{{- define "grpo.image" -}}
{{- $root := index . 0 -}}
{{- $image := $root.Values.image -}}
{{- $made := printf "%s/%s:%s" (trimSuffix "/" $image.registry) (index . 2) ($image.tag | default $root.Chart.AppVersion) -}}
{{ get $root.Values.images (index . 1) | default (trimPrefix "/" $made) | quote }}
{{- end }}

{{- define "grpo.rules" -}}
- apiGroups: [grpo-operator.dev]
  resources: [grporuns, retrieverruns, sftruns]
  verbs: [get, list, watch, delete]  # delete is for spec.ttlSecondsAfterFinished
- apiGroups: [grpo-operator.dev]
  resources: [grposweeps]
  verbs: [get, list, watch]
- apiGroups: [grpo-operator.dev]
  resources: [grporuns]
  verbs: [create, patch]  # a sweep makes its runs, and suspends them
# The finalizers subresource is what lets a child name the run as its owner.
- apiGroups: [grpo-operator.dev]
  resources:
    [grporuns/status, grporuns/finalizers, sftruns/status, sftruns/finalizers,
     retrieverruns/status, retrieverruns/finalizers, grposweeps/status, grposweeps/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, delete{{ if ne (include "grpo.maxSessionPods" .) "0" }}, create{{ end }}]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, create]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch, create, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events, secrets]
  verbs: [create]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch, create, patch, delete]  # patch starts the Job that empties a deleted run's object storage
- apiGroups: [jobset.x-k8s.io]
  resources: [jobsets]
  verbs: [list, watch, create, delete]
- apiGroups: [kubeflow.org]
  resources: [pytorchjobs]
  verbs: [list, watch, create, delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch, create, patch, delete]
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out a value that the old chart lacked. */}}
{{- define "grpo.maxSessionPods" -}}
{{- hasKey .Values "maxSessionPods" | ternary .Values.maxSessionPods 512 | int -}}
{{- end }}
