"""Turns tasks into batches to train on: it has them played and graded, and works out advantages."""
