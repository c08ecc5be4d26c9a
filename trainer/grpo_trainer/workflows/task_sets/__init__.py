"""Task sets of the `verifiers` library. Its pins clash with ours, so a worker process plays them."""
