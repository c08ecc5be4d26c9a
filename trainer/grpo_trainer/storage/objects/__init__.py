"""A run's folder in object storage: each pod works in a local folder, and exchanges files with the store."""
