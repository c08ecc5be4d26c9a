"""Scores a model on benchmarks. `evaluation.evaluate` is the interface; `__main__` is the Job."""
