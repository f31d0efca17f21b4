"""Each kind of mask that attention takes, behind the one interface in `base`."""
