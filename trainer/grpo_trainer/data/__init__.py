"""Rows, messages and prompts, read in one way for every kind of run."""
