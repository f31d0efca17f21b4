"""A layer of experts. For a token x, and each expert that it chose with weight w:

    before = x @ up.T + up_bias      hidden = act(before)
    out += w (hidden @ down.T + down_bias)

The choices are sorted by expert into slots. Every product is then the one GEMM, over tiles of
slots, and gathers x or the gradient g of `out` as it loads them. Of all that the forward computes,
the backward needs only `before`:

    e = g @ down      dw = e . hidden + g . down_bias      dbefore = w e act'(before)
    ddown = g.T @ (w hidden)      dup = dbefore.T @ x      dx += dbefore @ up

Each token sums its own slots, and each expert its own, in a fixed order. There are no atomics.

    sorting     the tables of slots
    schedules   the tiles of a product
    epilogues   what becomes of a tile's rows, with `activations`
    sums        over a token's slots, over an expert's, and of the router's gradient
    build       the kernels of each pass, in order
"""
