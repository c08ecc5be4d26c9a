"""The tools of `spec.tools`: what the model is told of them, and what a call to one does."""
