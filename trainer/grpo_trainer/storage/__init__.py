"""The run's folder, with its checkpoints and exports, and the starting model's files."""
