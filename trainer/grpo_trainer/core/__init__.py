"""The records that the parts exchange, and pure decisions about them. It does no I/O."""
