apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "grpo.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "grpo.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "grpo.selector" . | nindent 6 }}
  template:
    metadata:
      {{- $istio := dict "sidecar.istio.io/inject" "false" "istio.io/dataplane-mode" "none" }}
      {{- range $key, $_ := .Values.podAnnotations }}{{ $_ = unset $istio $key }}{{ end }}
      labels: {{- merge (include "grpo.labels" . | fromYaml) .Values.podLabels $istio | toYaml | nindent 8 }}
      annotations: {{- merge dict .Values.podAnnotations (dict "linkerd.io/inject" "disabled") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "grpo.name" . }}
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "grpo.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "grpo.image" (list . "operator" "grpo-operator") }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            # The replica's name in the Lease. Without it kopf also looks up the user's name, and this user has none.
            - name: POD_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: GRPO_LEASE
              value: {{ include "grpo.name" . }}
            - name: GRPO_LEASE_NAMESPACE
              value: {{ .Release.Namespace | quote }}
            - name: GRPO_GPU_IMAGE
              value: {{ include "grpo.image" (list . "trainerGpu" "grpo-trainer-gpu") }}
            - name: GRPO_CPU_IMAGE
              value: {{ include "grpo.image" (list . "trainerCpu" "grpo-trainer-cpu") }}
            - name: GRPO_SANDBOX_IMAGE
              value: {{ include "grpo.image" (list . "sandbox" "grpo-sandbox") }}
            - name: GRPO_IMAGE_PULL_SECRETS
              value: "{{ range $index, $secret := .Values.imagePullSecrets }}{{ if $index }},{{ end }}{{ $secret.name }}{{ end }}"
            - name: GRPO_NAMESPACES
              value: {{ join "," .Values.namespaces | quote }}
            - name: GRPO_BACKEND
              value: {{ .Values.backend | default "" | quote }}
            - name: GRPO_NETWORK_POLICIES
              value: {{ ne (toString .Values.networkPolicies) "false" | quote }}
            - name: GRPO_MAX_SESSION_PODS
              value: {{ include "grpo.maxSessionPods" . | quote }}
            - name: GRPO_OPERATOR_NAMESPACE
              value: {{ .Release.Namespace | quote }}
            - name: GRPO_OPERATOR_NAME
              value: {{ .Chart.Name | quote }}
            - name: GRPO_POLL_SECONDS
              value: {{ .Values.pollSeconds | quote }}
            - name: GRPO_LOG_LEVEL
              value: {{ .Values.logLevel }}
          ports:
            - name: metrics
              containerPort: 8080
            - name: health
              containerPort: 8081
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
