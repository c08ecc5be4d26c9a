"""Samplers that live outside the trainer process."""
