"""Products of a few rows with linear layers' weights, which take as long as reading the weights.

    h = x * rsqrt(mean(x^2) + eps) * (offset + norm_weight)     or x, without a norm
    y_i = h @ w_i.T + b_i
    out = act(y_0) * y_1 + residual                             or each y_i, or act(y_0)

A block makes one tile of a result's columns, for every row. The weights are the 16-row operand of
`mma.sync` and x is the 8-column one. The block's warps divide the tile's columns and each step's
depth, and the blocks of a cluster divide the steps. Their float32 sums meet in shared memory, and
are added in a fixed order.

A row's rsqrt is a factor of all its products. So a norm *inside* the product multiplies x by the
norm's weight as it passes through shared memory, sums its squares there, and scales the finished
sums.

Blocks are small, so that several fit on a multiprocessor, and each lets the next kernel start at
once. Whatever room a kernel leaves is thus taken by later kernels' blocks, which load weights:

    this kernel   | load weights ....... | load x, multiply, refill ... | add, write |
    next kernel                    | load weights ..................... wait ........ | load x

    build     the entry, which launches the norm's kernel too where there is one
    product   the kernel of the product
    block     which columns and steps a block has
    stages    the copies into shared memory, and the products from it
    norm      the norm, inside the product or before it
    sums      the exchange of partial sums
    results   the bias, the activation, the residual and the store
"""
