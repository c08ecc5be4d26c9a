"""The Hydra configs of Q-RAG, which become RetrieverRuns."""
