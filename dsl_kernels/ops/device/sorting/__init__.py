"""Stable sorts, which sort, top-k and scatter share. There is one for each range of row lengths.

    network.py   A team of lanes sorts a short row in registers, with a bitonic network.
    block.py     A block sorts a row in shared memory, by one 8-bit digit after another.
    passes.py    Many blocks sort a long row through global memory, with two launches a digit.

The last two are radix sorts from the least significant digit, on the counting sort in `ranking.py`.
`partition.py` is one pass of it over a whole row. No block ever waits for another.

Each is called as `sort(source, values, indices, scratch, layout, plan, stream)`, with addresses.
"""
