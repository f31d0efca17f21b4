"""Device helpers that ops share. Only compile workers import these."""
