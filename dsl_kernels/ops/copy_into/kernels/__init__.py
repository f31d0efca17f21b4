"""The CuTe code of the strided copy."""
