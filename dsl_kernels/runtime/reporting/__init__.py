"""Counts, records and explains how calls are served."""
