"""The backward of minimum and maximum. Only compile workers import `kernel`."""
