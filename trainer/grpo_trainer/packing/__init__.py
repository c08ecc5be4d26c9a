"""Runs completions through the model with no padding, and with each prompt once."""
