"""Imports the configs of RAGEN."""
