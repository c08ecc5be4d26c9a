"""Reward functions, and the grader that applies a run's rewards to completions. Needs no torch."""
