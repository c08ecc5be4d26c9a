"""Makes the pods that a run's routers order for their sessions, and deletes them afterwards."""
