"""A layer of stacked experts, each of which serves the tokens that chose it."""
