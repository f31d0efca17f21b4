"""Carries a call from PyTorch's dispatcher to a loaded kernel. Knows no op by name."""
