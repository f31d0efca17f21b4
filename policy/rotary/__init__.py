"""Rotary embedding: `calls` chooses the kernel, and `arguments` defines what the kernel takes."""
