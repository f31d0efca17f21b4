"""The CuTe code of the strided copy. Bits are moved and never converted.

    rows   for layouts in the same order, or with shared runs of at least 128 bytes
    tiles  for any others. It is fastest where each innermost dimension is a multiple of 16 bytes.

A kernel depends on the size of an element and not on its dtype, so its spec has the dtype `any`.
"""
