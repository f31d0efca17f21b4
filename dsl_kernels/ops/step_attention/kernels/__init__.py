"""Attention for one new token of each sequence, with all that comes before it.

    q, k = rotate(norm(q)), rotate(norm(k))
    keys[slot], values[slot] = k, v
    out = softmax(scale * q @ keys.T) @ values, over the keys up to `slot` that the mask shows

A *team* serves one key head of one sequence. The query heads of its group are the rows of its
products, so each key is read once. The team's warps take tiles of keys in turn, from the newest
back, and each ends with a *part*: its rows' results over its own keys.

    share   a block's place in the launch, and the layout of its shared memory
    token   the norm and the rotation of the new token's heads
    tiles   a warp's copies of its tiles, and its products with them
    parts   the merging of parts: a block's warps, then a cluster's blocks, then a team's clusters
    attend  the kernel, which puts these in order
"""
