"""Rewards that run the model's programs in the sandbox."""
