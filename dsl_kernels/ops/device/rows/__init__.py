"""One way to load and reduce rows, of any length and alignment.

A *team* of threads serves each row: a few lanes of a warp, some warps, or a cluster of blocks. The
row is cut into *vectors* of 16 bytes, which are dealt to the team's threads in turn. A thread
copies its *share* of them to slots of its own in shared memory, all at once and with no barrier,
and then reads them as often as it likes. A share that does not fit passes through in tiles.

So a kernel is three steps, and the team's shape is only an argument of the launch:

    for i in range(share.count):          fold each vector into a statistic
    team.reduce(statistic)                merge the threads' statistics, in a fixed order
    for i in reversed(range(share.count)) write the result, from the tile that is still there

    vectors.py     a row in global memory
    team.py        teams, their shares, their reductions and their launch
    staging.py     the slots in shared memory
    statistics.py  what can be reduced
    columns.py     sums down the columns, for the gradients of parameters
"""
