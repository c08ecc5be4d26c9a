"""`grpo init`: a first manifest for a model and a data set."""
