"""Stable sorts, which sort, top-k and scatter share. There is one for each range of row lengths.

    network.py   A team of lanes sorts a short row in registers, with a bitonic network.
    block.py     A block sorts a row in shared memory, by one 8-bit digit after another.
    passes.py    Many blocks sort a long row through global memory, in two launches per digit.

The last two are least-significant-digit radix sorts, built on the counting sort in `ranking.py`.
`partition.py` does one radix pass over a whole row. No block ever waits for another.

Each sort is called as `sort(source, values, indices, scratch, layout, plan, stream)`, where the
first four arguments are addresses.
"""
