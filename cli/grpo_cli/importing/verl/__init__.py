"""What RAGEN and rLLM share: both are configs of Hydra for the trainer of verl."""
