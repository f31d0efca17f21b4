"""`act(gate) * up`, as used in a gated MLP. Only compile workers import `kernel`."""
