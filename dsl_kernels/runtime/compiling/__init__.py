"""Runs the compiler and the linker, outside the process of the job."""
