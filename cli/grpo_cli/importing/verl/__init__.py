"""Imports verl's scripts and configs, and the keys that RAGEN and rLLM take from it."""
