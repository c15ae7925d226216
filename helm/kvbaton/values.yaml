# docs/guides/kubernetes.md explains these. `flags` are the commands' own, without the dashes: {kv-cache-dtype: fp8_e4m3}.

image:
  name: kvbaton:cpu # build it from docker/Dockerfile, and push it to your registry
  pullPolicy: IfNotPresent
  pullSecrets: []

model: "" # a hub id, or a folder in one of workers.volumes; empty for the default model
weightVersion: "" # never use a name twice; empty makes a new one whenever the weights may have changed
drainSeconds: 30 # that a stopping pod gives its requests
otlpTracesEndpoint: ""

secrets:
  # With the key KVBATON_CLUSTER_SECRET, and any of KVBATON_API_KEY, KVBATON_ADMIN_API_KEY, KVBATON_HICACHE_STORAGE
  # and HF_TOKEN. Without it, the chart makes one from a random cluster secret and the values below.
  existingSecret: ""
  apiKey: ""
  adminApiKey: ""
  hicacheStorage: ""
  hfToken: ""

bootstrap:
  pod:
    resources: {requests: {cpu: 100m, memory: 256Mi}}

router:
  replicas: 2
  flags: {}
  service: {type: ClusterIP, port: 30000}
  # Every `pod` takes resources, env, annotations, nodeSelector, tolerations and affinity.
  pod:
    resources: {requests: {cpu: "1", memory: 1Gi}}

workers: # both roles
  flags: {}
  startupSeconds: 3600 # to download and load the model
  rollout: {maxSurge: 1, maxUnavailable: 1} # with a spare worker's hardware, maxUnavailable may be 0
  gpuResource: nvidia.com/gpu
  # Such as rdma/ib, or vpc.amazonaws.com/efa. For EFA, also set flags: {disaggregation-transfer-backend: libfabric}.
  rdmaResource: ""
  rdmaDevices: 1 # how many of that resource each pod gets
  # A volume claim for downloads and compiled kernels. Without one, each pod starts afresh.
  # The workers on every node mount it at once, so it must be ReadWriteMany.
  cacheClaim: ""
  volumes: []
  volumeMounts: []

prefill:
  replicas: 1
  hosts: 1 # for each worker; more than one needs LeaderWorkerSet
  gpus: 0 # on each host
  flags: {}
  # A worker's pod requests 2 cores and 4Gi for each GPU, or that much in all if it has none.
  # A request or a limit in `resources` replaces that. On CPUs, give it memory for the weights and the pool.
  pod: {}
  autoscaling: {enabled: false, maxReplicas: 8, requestsPerWorker: 2}

decode:
  replicas: 2
  hosts: 1
  gpus: 0
  flags: {}
  pod: {}
  autoscaling: {enabled: false, maxReplicas: 8, requestsPerWorker: 32}

networkPolicy: {enabled: true}
disruptionBudget: {enabled: true}
serviceMonitor: {enabled: false, labels: {}} # needs the Prometheus operator
prometheusUrl: "" # that autoscaling asks; it needs KEDA and the ServiceMonitor
