"""Deleting a run's folder from object storage, once the run has gone."""
