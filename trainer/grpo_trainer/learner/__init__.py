"""Turns batches into updates of the weights. It knows nothing of text, rewards or samplers."""
