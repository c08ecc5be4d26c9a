"""The tasks of Reasoning Gym. The package runs only in the sandbox, so the trainer need not have it."""
