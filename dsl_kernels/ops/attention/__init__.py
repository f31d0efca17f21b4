"""Attention's forward pass."""
