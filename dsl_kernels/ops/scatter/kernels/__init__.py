"""out[i] = base[i] + alpha * (the sum of source[j] over all j with index[j] = i), in float32.

Atomic additions would round at every step, contend where indices repeat, and differ between runs.
These kernels sort the indices instead, so that one thread can add up each element of the result.

1. `segments.py` checks the indices, and a stable sort brings equal ones together in *segments*.
2. `segments.py` lists where each segment starts and stops.
3. `sums.py` sums each *piece*, a fixed stretch of the sorted indices, that lies within one segment.
   Pieces form a tree: one of the first level sums 32 or 64 slices, and a higher one as many pieces.
4. `sums.py` sums each segment, from the largest pieces inside it and the slices at its two ends.

Without pieces, a few threads would do all the work of a segment that holds most of the indices.
"""
