image:
  # Where `make images REGISTRY=...` pushed the images.
  registry: ""
  # Defaults to the chart's appVersion.
  tag: ""
  # Of the operator's own image. A run sets spec.workers.imagePullPolicy.
  pullPolicy: IfNotPresent

# Whole image names, each replacing the one made from `image`.
images:
  operator: ""
  trainerGpu: ""
  trainerCpu: ""
  sandbox: ""

# As in a pod, such as [{name: registry}], for the operator's pod and every run's.
# Each must exist in each of those namespaces.
imagePullSecrets: []

# The namespaces whose runs are served. The operator gets rights in these alone. Empty: the whole cluster.
namespaces: []

# Each run gets a NetworkPolicy that lets only its own trainers and the operator reach its pods.
# With false, those that exist are removed. The sandbox router keeps its own either way.
networkPolicies: true

# The most pods that one run may have for its sandbox sessions, whatever its spec says.
# With 0 there are none, and the operator gets no right to create pods.
maxSessionPods: 512

# One works, and the others wait for its Lease. Training goes on while there is none.
replicas: 2

# PyTorchJob, JobSet or Job, for runs that name none. Empty takes the first of these that the cluster serves.
backend: ""

# How often the progress of a running run is read.
pollSeconds: 5
logLevel: INFO

monitoring:
  # These two need the CRDs of the Prometheus Operator. Without it, load files/alerts.yaml as a rules file.
  serviceMonitor: false
  prometheusRule: false
  # Labels of both, such as the `release` that your Prometheus selects.
  labels: {}
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false

crds:
  # Turn off for a second release on one cluster, or where CRDs are managed apart.
  install: true

rbac:
  # Adds runs to the built-in view, edit and admin roles.
  aggregate: true

resources:
  requests:
    cpu: 100m
    memory: 192Mi
  limits:
    memory: 1Gi

# The pod opts out of Istio and Linkerd, unless these say otherwise.
podLabels: {}
podAnnotations: {}
# Each key replaces that of the `restricted` default; null removes it.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
nodeSelector: {}
affinity: {}
# Of the operator's own pods. They need one where every node is tainted.
tolerations: []
priorityClassName: ""
