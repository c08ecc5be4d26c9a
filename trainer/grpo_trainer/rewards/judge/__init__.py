"""The reward `judge`: a model that scores each reply by a rubric."""
