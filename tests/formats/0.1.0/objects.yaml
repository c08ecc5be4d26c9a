apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: demo
  namespace: team
  uid: 11111111-2222-3333-4444-555555555555
  generation: 1
spec:
  model:
    name: org/model
    revision: main
    trustRemoteCode: false
  dataset:
    path: data.jsonl
    promptColumn: prompt
    maxPromptTokens: 1024
  training:
    learningRate: 1.0e-06
    perDeviceBatchSize: 8
    gradientAccumulationSteps: 1
    scheduler: linear
    warmupRatio: 0.0
    weightDecay: 0.0
    maxGradNorm: 1.0
    sharding: DDP
    offload: None
    gradientCheckpointing: true
    seed: 42
  workers:
    nodes: 1
    gpus: 0
    gpuResourceName: nvidia.com/gpu
    sharedMemorySize: 8Gi
    terminationGracePeriodSeconds: 300
  storage:
    whenDeleted: Retain
  checkpoints:
    every: 10%
    keep: 1
  preflight:
    enabled: false
    timeoutSeconds: 7200
  restarts:
    limit: 3
    backoffSeconds: 10
  stalls:
    afterSeconds: 900
    loadingSeconds: 3600
    action: Restart
  health:
    onDivergence: Stop
  scheduling:
    gang: false
  suspend: false
  hub:
    repo: org/model
    revision: v1
    secretName: hf
    private: true
    overwrite: false
    retrySeconds: 86400
    publisher: {}
  benchmarks:
  - name: math_500
    temperature: 0.6
    topP: 0.95
    topK: 0
    seed: 0
  evaluation:
    maxConcurrent: 1
    startTimeoutSeconds: 86400
  logging:
    tensorboard: true
    completions: false
  sandbox:
    provider: Builtin
    e2b:
      maxConcurrent: 20
      creationsPerSecond: 1.0
    replicas: 2
    workers: 2
    isolation: Landlock
  trainerArgs: {}
  rewards:
  - name: accuracy
    weight: 1.0
  episodes:
    groups: 8
    updates: 1
    advantages:
      credit: Trajectory
      over: Group
      method: MeanStd
      discount: 0.0
      bonus: 0.0
      divideBySteps: false
    maskEndings: []
    maxConcurrent: 128
    timeoutSeconds: 3600
    tries: 3
    keepTraces: 100
  algorithm:
    generations: 8
    iterations: 1
    loss: dapo
    beta: 0.0
    epsilon: 0.2
    scaleRewards: group
    maskTruncated: false
  rollout:
    tensorParallel: 1
    maxCompletionTokens: 1024
    temperature: 1.0
    topP: 1.0
    topK: 0
    minP: 0.0
    repetitionPenalty: 1.0
    overlap: false
    sidecar:
      weightsMedium: Memory
      timeoutSeconds: 7200
  update:
    packed: true
status:
  phase: Succeeded
  observedGeneration: 1
  conditions:
  - type: StorageReady
    status: 'False'
    reason: ClaimPending
    message: Claim demo-16b81-data-8dea has no volume yet.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Running
    status: 'False'
    reason: Complete
    message: Training is complete.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Published
    status: 'True'
    reason: UpToDate
    message: Every export so far is in org/model.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Benchmarked
    status: 'True'
    reason: UpToDate
    message: Every checkpoint so far has its scores.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Trained
    status: 'True'
    reason: Complete
    message: Training is complete.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Succeeded
    status: 'True'
    reason: Complete
    message: Training is complete.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  progress:
    step: 10
    totalSteps: 10
    activity: updating
    seconds: {}
    metrics: {}
  display:
    step: 10/10
    best: 10 (+0.500)
  checkpoints:
  - step: 0
    benchmarks:
    - name: math_500
      score: 0.2
      stderr: 0.01
  - step: 5
    repo: org/model
    revision: v1-step-000000005
    commit: commit-3
    cardHasScores: true
    benchmarks:
    - name: math_500
      score: 0.45
      stderr: 0.01
      gain: 0.25
      gainLow: 0.15
      gainHigh: 0.35
  - step: 10
    path: exports/step-000000010
    repo: org/model
    revision: v1-step-000000010
    commit: commit-4
    cardHasScores: true
    benchmarks:
    - name: math_500
      score: 0.7
      stderr: 0.01
      gain: 0.5
      gainLow: 0.4
      gainHigh: 0.6
  exported:
  - first: 5
    last: 10
    stride: 5
  exportListFinal: true
  best:
    step: 10
    benchmark: math_500
    score: 0.7
    gain: 0.5
    gainLow: 0.385641
    gainHigh: 0.614359
    beyondNoise: true
    compared: 2
    throughStep: 10
    sinceRecord: 0
  release:
    step: 10
    repo: org/model
    revision: v1
    commit: commit-5
  pendingJobs: 0
  failedBenchmarks: 0
  retries: []
  storage:
    claimName: demo-16b81-data-8dea
    folder: demo-11111111-2222-3333-4444-555555555555
  attempt:
    number: 1
    kind: Job
    name: demo-16b81-a1
    startTime: '2026-01-01T12:00:00Z'
    silenceStartTime: '2026-01-01T12:00:00Z'
  crashes: 0
  restarts: 0
  activeSeconds: 0
  findings: []
  startTime: '2026-01-01T12:00:00Z'
  trainingEndTime: '2026-01-01T12:00:00Z'
  completionTime: '2026-01-01T12:00:00Z'
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: running
  namespace: team
  uid: 11111111-2222-3333-4444-555555555555
  generation: 1
spec:
  model:
    name: org/model
    revision: main
    trustRemoteCode: false
  dataset:
    path: data.jsonl
    promptColumn: prompt
    maxPromptTokens: 1024
  training:
    learningRate: 1.0e-06
    perDeviceBatchSize: 8
    gradientAccumulationSteps: 1
    scheduler: linear
    warmupRatio: 0.0
    weightDecay: 0.0
    maxGradNorm: 1.0
    sharding: DDP
    offload: None
    gradientCheckpointing: true
    seed: 42
  workers:
    nodes: 1
    gpus: 0
    gpuResourceName: nvidia.com/gpu
    sharedMemorySize: 8Gi
    terminationGracePeriodSeconds: 300
  storage:
    whenDeleted: Retain
  checkpoints:
    every: 10%
    keep: 2
  preflight:
    enabled: false
    timeoutSeconds: 7200
  restarts:
    limit: 3
    backoffSeconds: 10
  stalls:
    afterSeconds: 900
    loadingSeconds: 3600
    action: Restart
  health:
    onDivergence: Stop
  scheduling:
    gang: false
  suspend: false
  hub:
    revision: main
    private: true
    overwrite: false
    retrySeconds: 86400
    publisher: {}
  benchmarks: []
  evaluation:
    maxConcurrent: 1
    startTimeoutSeconds: 86400
  logging:
    tensorboard: true
    completions: false
  sandbox:
    provider: Builtin
    e2b:
      maxConcurrent: 20
      creationsPerSecond: 1.0
    replicas: 2
    workers: 2
    isolation: Landlock
  trainerArgs: {}
  rewards:
  - name: accuracy
    weight: 1.0
  episodes:
    groups: 8
    updates: 1
    advantages:
      credit: Trajectory
      over: Group
      method: MeanStd
      discount: 0.0
      bonus: 0.0
      divideBySteps: false
    maskEndings: []
    maxConcurrent: 128
    timeoutSeconds: 3600
    tries: 3
    keepTraces: 100
  algorithm:
    generations: 8
    iterations: 1
    loss: dapo
    beta: 0.0
    epsilon: 0.2
    scaleRewards: group
    maskTruncated: false
  rollout:
    tensorParallel: 1
    maxCompletionTokens: 1024
    temperature: 1.0
    topP: 1.0
    topK: 0
    minP: 0.0
    repetitionPenalty: 1.0
    overlap: false
    sidecar:
      weightsMedium: Memory
      timeoutSeconds: 7200
  update:
    packed: true
status:
  phase: Running
  observedGeneration: 1
  conditions:
  - type: StorageReady
    status: 'False'
    reason: ClaimPending
    message: Claim running-16b81-data-8dea has no volume yet.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Running
    status: 'True'
    reason: Training
    message: Attempt 2 is running.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T13:00:00Z'
  - type: Stalled
    status: 'False'
    reason: Working
    message: The heartbeat moves.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T13:00:00Z'
  progress:
    step: 2
    totalSteps: 4
    activity: updating
    seconds: {}
    metrics:
      loss: 0.5
  display:
    step: 2/4
    loss: '0.500'
  checkpoints:
  - step: 2
    path: exports/step-000000002
    benchmarks: []
  exported:
  - first: 2
    last: 2
    stride: 1
  pendingJobs: 0
  failedBenchmarks: 0
  retries: []
  storage:
    claimName: running-16b81-data-8dea
    folder: running-11111111-2222-3333-4444-555555555555
  attempt:
    number: 2
    kind: Job
    name: running-16b81-a2
    startTime: '2026-01-01T13:00:00Z'
    heartbeatTime: '2026-01-01T13:00:00Z'
  crashes: 1
  restarts: 1
  activeSeconds: 0
  findings: []
  lastInterruption:
    attempt: 1
    reason: Crashed
    message: 'Rank 0: it broke'
    rank: 0
    time: '2026-01-01T12:00:00Z'
    retryTime: '2026-01-01T12:00:10Z'
  startTime: '2026-01-01T12:00:00Z'
---
apiVersion: grpo-operator.dev/v1alpha1
kind: SFTRun
metadata:
  name: warm
  namespace: team
  uid: 11111111-2222-3333-4444-555555555555
  generation: 1
spec:
  model:
    name: org/model
    revision: main
    trustRemoteCode: false
  dataset:
    path: data.jsonl
    promptColumn: prompt
    completionColumn: solution
  training:
    learningRate: 0.01
    perDeviceBatchSize: 8
    gradientAccumulationSteps: 1
    maxSteps: 4
    scheduler: linear
    warmupRatio: 0.0
    weightDecay: 0.0
    maxGradNorm: 1.0
    sharding: DDP
    offload: None
    gradientCheckpointing: true
    seed: 42
  workers:
    nodes: 1
    gpus: 0
    gpuResourceName: nvidia.com/gpu
    sharedMemorySize: 8Gi
    terminationGracePeriodSeconds: 300
  storage:
    whenDeleted: Retain
  checkpoints:
    every: 2
    keep: 2
  preflight:
    enabled: false
    timeoutSeconds: 7200
  restarts:
    limit: 3
    backoffSeconds: 10
  stalls:
    afterSeconds: 900
    loadingSeconds: 3600
    action: Restart
  health:
    onDivergence: Stop
  scheduling:
    gang: false
  suspend: false
  hub:
    revision: main
    private: true
    overwrite: false
    retrySeconds: 86400
    publisher: {}
  benchmarks: []
  evaluation:
    maxConcurrent: 1
    startTimeoutSeconds: 86400
  logging:
    tensorboard: false
    completions: false
  sandbox:
    provider: Builtin
    e2b:
      maxConcurrent: 20
      creationsPerSecond: 1.0
    replicas: 2
    workers: 2
    isolation: Landlock
  trainerArgs: {}
  sequences:
    maxTokens: 1024
    packing: false
status:
  phase: Running
  observedGeneration: 1
  conditions:
  - type: StorageReady
    status: 'False'
    reason: ClaimPending
    message: Claim warm-16b81-data-8dea has no volume yet.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Running
    status: 'True'
    reason: Training
    message: Attempt 2 is running.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T13:00:00Z'
  - type: Stalled
    status: 'False'
    reason: Working
    message: The heartbeat moves.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T13:00:00Z'
  progress:
    step: 2
    totalSteps: 4
    activity: updating
    seconds: {}
    metrics:
      loss: 0.5
  display:
    step: 2/4
    loss: '0.500'
  checkpoints:
  - step: 2
    path: exports/step-000000002
    benchmarks: []
  exported:
  - first: 2
    last: 2
    stride: 1
  pendingJobs: 0
  failedBenchmarks: 0
  retries: []
  storage:
    claimName: warm-16b81-data-8dea
    folder: warm-11111111-2222-3333-4444-555555555555
  attempt:
    number: 2
    kind: Job
    name: warm-16b81-a2
    startTime: '2026-01-01T13:00:00Z'
    heartbeatTime: '2026-01-01T13:00:00Z'
  crashes: 1
  restarts: 1
  activeSeconds: 0
  findings: []
  lastInterruption:
    attempt: 1
    reason: Crashed
    message: 'Rank 0: it broke'
    rank: 0
    time: '2026-01-01T12:00:00Z'
    retryTime: '2026-01-01T12:00:10Z'
  startTime: '2026-01-01T12:00:00Z'
---
apiVersion: grpo-operator.dev/v1alpha1
kind: RetrieverRun
metadata:
  name: tiny
  namespace: team
  uid: 11111111-2222-3333-4444-555555555555
  generation: 1
spec:
  model:
    name: org/encoder
    revision: main
    trustRemoteCode: false
  dataset:
    path: data.jsonl
  training:
    learningRate: 0.003
    perDeviceBatchSize: 6
    gradientAccumulationSteps: 2
    maxSteps: 4
    warmupSteps: 0
    finalRatio: 0.1
    adamBeta1: 0.9
    adamBeta2: 0.98
    adamEpsilon: 1.0e-06
    weightDecay: 0.0005
    maxGradNorm: 2.0
    dropout: true
    seed: 42
  workers:
    nodes: 1
    gpus: 0
    gpuResourceName: nvidia.com/gpu
    sharedMemorySize: 8Gi
    terminationGracePeriodSeconds: 300
  storage:
    whenDeleted: Retain
  checkpoints:
    every: 2
    keep: 2
  preflight:
    enabled: false
    timeoutSeconds: 7200
  restarts:
    limit: 3
    backoffSeconds: 10
  stalls:
    afterSeconds: 900
    loadingSeconds: 3600
    action: Restart
  health:
    onDivergence: Stop
  scheduling:
    gang: false
  suspend: false
  hub:
    revision: main
    private: true
    overwrite: false
    retrySeconds: 86400
    publisher: {}
  benchmarks: []
  evaluation:
    maxConcurrent: 1
    startTimeoutSeconds: 86400
  logging:
    tensorboard: false
    completions: false
  retrieval:
    picks: 2
    maxPassageTokens: 220
    maxPieceTokens: 64
    order: Picked
    positions:
      scheme: None
  feedback:
    source: Gold
    scale: 1.0
    penalizeExtraPicks: false
    stopWhenPaid: true
  algorithm:
    discount: 0.99
    lambda: 0.5
    alpha: 0.05
    tau: 0.02
    topK: 5
    randomTransitions: 0
    streams: 1
status:
  phase: Running
  observedGeneration: 1
  conditions:
  - type: StorageReady
    status: 'False'
    reason: ClaimPending
    message: Claim tiny-16b81-data-8dea has no volume yet.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  - type: Running
    status: 'True'
    reason: Training
    message: Attempt 2 is running.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T13:00:00Z'
  - type: Stalled
    status: 'False'
    reason: Working
    message: The heartbeat moves.
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T13:00:00Z'
  progress:
    step: 2
    totalSteps: 4
    activity: updating
    seconds: {}
    metrics:
      loss: 0.5
  display:
    step: 2/4
    loss: '0.500'
  checkpoints:
  - step: 2
    path: exports/step-000000002
    benchmarks: []
  exported:
  - first: 2
    last: 2
    stride: 1
  pendingJobs: 0
  failedBenchmarks: 0
  retries: []
  storage:
    claimName: tiny-16b81-data-8dea
    folder: tiny-11111111-2222-3333-4444-555555555555
  attempt:
    number: 2
    kind: Job
    name: tiny-16b81-a2
    startTime: '2026-01-01T13:00:00Z'
    heartbeatTime: '2026-01-01T13:00:00Z'
  crashes: 1
  restarts: 1
  activeSeconds: 0
  findings: []
  lastInterruption:
    attempt: 1
    reason: Crashed
    message: 'Rank 0: it broke'
    rank: 0
    time: '2026-01-01T12:00:00Z'
    retryTime: '2026-01-01T12:00:10Z'
  startTime: '2026-01-01T12:00:00Z'
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPOSweep
metadata:
  name: tune
  uid: ''
  generation: 1
spec:
  template:
    spec:
      model:
        name: org/model
        revision: main
        trustRemoteCode: false
      dataset:
        path: data.jsonl
        promptColumn: prompt
        maxPromptTokens: 1024
      training:
        learningRate: 1.0e-06
        perDeviceBatchSize: 8
        gradientAccumulationSteps: 1
        scheduler: linear
        warmupRatio: 0.0
        weightDecay: 0.0
        maxGradNorm: 1.0
        sharding: DDP
        offload: None
        gradientCheckpointing: true
        seed: 42
      workers:
        nodes: 1
        gpus: 0
        gpuResourceName: nvidia.com/gpu
        sharedMemorySize: 8Gi
        terminationGracePeriodSeconds: 300
      storage:
        whenDeleted: Retain
      checkpoints:
        every: 10%
        keep: 2
      preflight:
        enabled: true
        timeoutSeconds: 7200
      restarts:
        limit: 3
        backoffSeconds: 10
      stalls:
        afterSeconds: 900
        loadingSeconds: 3600
        action: Restart
      health:
        onDivergence: Stop
      scheduling:
        gang: false
      suspend: false
      hub:
        revision: main
        private: true
        overwrite: false
        retrySeconds: 86400
        publisher: {}
      benchmarks:
      - name: aime24
        temperature: 0.6
        topP: 0.95
        topK: 0
        seed: 0
      evaluation:
        maxConcurrent: 1
        startTimeoutSeconds: 86400
      logging:
        tensorboard: true
        completions: false
      sandbox:
        provider: Builtin
        e2b:
          maxConcurrent: 20
          creationsPerSecond: 1.0
        replicas: 2
        workers: 2
        isolation: Landlock
      trainerArgs: {}
      rewards:
      - name: accuracy
        weight: 1.0
      episodes:
        groups: 8
        updates: 1
        advantages:
          credit: Trajectory
          over: Group
          method: MeanStd
          discount: 0.0
          bonus: 0.0
          divideBySteps: false
        maskEndings: []
        maxConcurrent: 128
        timeoutSeconds: 3600
        tries: 3
        keepTraces: 100
      algorithm:
        generations: 8
        iterations: 1
        loss: dapo
        beta: 0.0
        epsilon: 0.2
        scaleRewards: group
        maskTruncated: false
      rollout:
        tensorParallel: 1
        maxCompletionTokens: 1024
        temperature: 1.0
        topP: 1.0
        topK: 0
        minP: 0.0
        repetitionPenalty: 1.0
        overlap: false
        sidecar:
          weightsMedium: Memory
          timeoutSeconds: 7200
      update:
        packed: true
  grid:
  - field: training.seed
    values:
    - 0
    - 1
  maxConcurrent: 2
  halving:
    firstStep: 10
    factor: 2
    standardErrors: 2.0
  suspend: false
status:
  phase: Running
  observedGeneration: 1
  conditions:
  - type: Running
    status: 'True'
    reason: Sweeping
    message: 'Runs: 1 halted, 1 running.'
    observedGeneration: 1
    lastTransitionTime: '2026-01-01T12:00:00Z'
  rankedBy: aime24
  leaderboard:
  - run: tune-1
    changes: training.seed=0
    phase: Running
    step: 0
    score: 0.5
    stderr: 0.01
    bestStep: 10
    rungs:
    - step: 10
      score: 0.5
      stderr: 0.01
  - run: tune-2
    changes: training.seed=1
    phase: Halted
    step: 0
    score: 0.1
    stderr: 0.01
    bestStep: 10
    rungs:
    - step: 10
      score: 0.1
      stderr: 0.01
  display:
    done: 1/2
    best: tune-1 (0.500)
  startTime: '2026-01-01T12:00:00Z'
