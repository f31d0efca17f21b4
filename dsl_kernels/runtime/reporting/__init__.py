"""Counts and records how calls are served."""
