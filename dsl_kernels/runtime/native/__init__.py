"""The native hook: a dispatcher kernel in C++ that repeats what the Python hook has decided."""
