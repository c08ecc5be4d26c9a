"""Judges maths answers. Only the worker processes import sympy."""
