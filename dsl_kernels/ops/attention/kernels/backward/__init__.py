"""The backward pass.

With P recomputed from the statistics that the forward saved, and D = rowsum(dO * O):

    S = Q @ K.T      P = exp(scale * S - LSE)      dV = P.T @ dO
    dP = dO @ V.T    dS = P * (dP - D)             dK = scale * dS.T @ Q      dQ = scale * dS @ K

A first launch (`prepare`) computes D and classifies the mask's tiles. In the second (`kernel`), a
persistent block on each SM takes one tile of keys after another (an *item*), and visits each tile
of queries that can see it (a *step*). dK and dV stay in registers. Each step's contribution to dQ
(a *term*) is added to a float32 buffer. A tile of that buffer is rounded as soon as its last term
has been added, so no extra launch zeroes or converts the buffer.

    producer    K, V | Q, dO (1) | Q, dO (2) | ...           waits for empty stages
    consumer 0       | S dP | P dS | dV dQ dK | S dP ...     dQ waits for the other's dS
    consumer 1            | S dP | P dS | dV dQ dK | ...
    adders                                      | dQ += ...  wait for a tile's first term
    finisher                                           ...   waits for a tile's last term

A block waits only for work that another running block has already taken, or that its own producer
will take. So the kernel cannot deadlock, however few of its blocks are resident.
"""
