"""Rotary embedding: `calls` says which kernel serves a call, and `arguments` what that takes."""
