"""The built-in ops, one folder each."""
