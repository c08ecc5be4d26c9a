# An accelerate config. `grpo import --accelerate` takes the sharding and the offload from it.
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: cpu
mixed_precision: bf16
