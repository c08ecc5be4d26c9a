"""Users' own reward functions, run in a process that can be stopped."""
