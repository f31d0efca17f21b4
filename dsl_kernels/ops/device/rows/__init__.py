"""One way to load and reduce rows, of any length and alignment.

A *team* of threads serves each row: a few lanes of a warp, some warps, or a cluster of blocks. The
row is cut into *vectors* of 16 bytes, which go to the team's threads round-robin. A thread copies
its *share* of the vectors to private slots in shared memory, all at once and with no barrier, and
can then read them many times. A share that does not fit is streamed through the slots one tile at a
time.

Every kernel then has the same three steps, and the team's shape is only a launch argument:

    for i in range(share.count):          fold each vector into a statistic
    team.reduce(statistic)                merge the threads' statistics, in a fixed order
    for i in reversed(range(share.count)) write the result, starting with the tile still loaded

    vectors.py     a row in global memory
    team.py        teams, their shares, their reductions and their launch
    staging.py     the slots in shared memory
    statistics.py  what can be reduced
    columns.py     sums down the columns, for the gradients of parameters
"""
