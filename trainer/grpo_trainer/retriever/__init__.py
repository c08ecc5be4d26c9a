"""A multi-step retriever: two text encoders that learn, by soft Q-learning, to pick passages."""
