"""Moves the policy's weights from the learner to a pool's servers, as changes."""
