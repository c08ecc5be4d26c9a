"""The worker. It runs under the Python that has `verifiers`, and cannot import what the trainer needs."""
