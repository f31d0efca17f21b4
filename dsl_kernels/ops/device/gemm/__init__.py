"""One persistent matrix product for Hopper, and the parts that plug into it.

Each block takes every nth tile of 128 x 256 that a *schedule* lists. Two *loaders* bring its
operands in steps of 64, and an *epilogue* gets its rows. One warpgroup loads, and two multiply 64
rows each:

    loading      steps of tile n   | first steps of tile n + 1, as stages come free
    multiplying    steps of tile n | epilogue of tile n | steps of tile n + 1

    mainloop  the kernel, and what a schedule and an epilogue must provide
    loaders   tiles by TMA, and rows that an index gathers
    runs      an epilogue's loads and stores
"""
