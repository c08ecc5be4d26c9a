"""Runs a plan on this machine: containers become processes, and volumes become folders."""
