"""`grpo check-gpu`: the GPU tests, in a pod on a cluster."""
