"""What stands in front of each vLLM server: in the trainer for a sidecar, and in its own pod for a pool."""
