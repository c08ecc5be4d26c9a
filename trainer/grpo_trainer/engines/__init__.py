"""What runs in vLLM's container. The operator names these modules, and a run may pin an older image."""
