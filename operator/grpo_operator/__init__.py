"""The operator: plans the objects of a run, applies them and reports the status."""
