"""What an attempt needs, whatever it trains: its ranks, progress, watchdog, saving and stopping."""
