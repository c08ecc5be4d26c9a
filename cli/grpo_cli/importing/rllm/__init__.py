"""Imports the configs of rLLM."""
