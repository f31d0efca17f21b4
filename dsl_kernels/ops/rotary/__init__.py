"""Rotary embedding of q and k. Only compile workers import `kernel`."""
