"""Turns a GRPOSweep into runs, and its runs into a leaderboard."""
