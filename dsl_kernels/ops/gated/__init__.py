"""`act(gate) * up`, as a gated MLP has it. Only compile workers import `kernel`."""
