"""The backward pass.

With P recomputed from the statistics that the forward saved, and D = rowsum(dO * O):

    S = Q @ K.T      P = exp(scale * S - LSE)      dV = P.T @ dO
    dP = dO @ V.T    dS = P * (dP - D)             dK = scale * dS.T @ Q      dQ = scale * dS @ K

A first launch (`prepare`) computes D and sorts the mask's tiles. In the second (`kernel`), a block
on each multiprocessor takes one tile of keys after another, and steps through the tiles of queries
that can see it. dK and dV stay in registers. Each step's term of dQ is added to a float32 buffer,
and a tile of that is rounded as soon as its last term is in, so no launch zeroes or converts it.

    producer    K, V | Q, dO (1) | Q, dO (2) | ...           waits for empty stages
    consumer 0       | S dP | P dS | dV dQ dK | S dP ...     dQ waits for the other's dS
    consumer 1            | S dP | P dS | dV dQ dK | ...
    adders                                      | dQ += ...  wait for a tile's first term
    finisher                                           ...   waits for a tile's last term

Every wait on another block is for work that a running block has already taken, or that the waiting
block's own producer will take, so the kernel ends however few of its blocks are resident.
"""
