"""An append-only log in which every record carries a signed checkpoint."""
