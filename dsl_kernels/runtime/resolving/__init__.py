"""Finds the kernel for a spec in a bundle or a cache, has it compiled otherwise, and loads it."""
