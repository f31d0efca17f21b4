"""Says how a call would be served, without serving it."""
