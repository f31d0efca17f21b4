"""A model's output projection and its loss together, so that the logits are never all held."""
