"""What every reader of the Hub shares: limits on waiting, and telling an outage from a refusal."""
