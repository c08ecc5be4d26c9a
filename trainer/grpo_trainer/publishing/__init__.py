"""Pushes exports to the Hub. It holds the write token, so it runs no code of the user's."""
