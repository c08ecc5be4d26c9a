"""Samplers turn token ids into more token ids. They know nothing of prompts, rewards or training."""
