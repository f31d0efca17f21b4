"""Causal depthwise convolution. For one channel, with `h = width - 1`:

    z[t] = b + sum of w[k] * x[t - h + k]        y[t] = act(z[t])
    g[t] = dy[t] * act'(z[t])                    dx[t] = sum of w[k] * g[t + h - k]
    dw[k] = sum of g[t] * x[t - h + k]           db = sum of g[t]

Tokens outside the row are 0, and a term is left out if its two tokens differ in `seq_idx`. The
backward computes z again. Each span of tokens writes its part of dw and db, and `ColumnSums` adds
the parts in a fixed order.

    filters.py        the sums above, on registers
    passes.py         what the launches of the two layouts share
    channels_last.py  a thread walks along the tokens with a few channels
    ring.py           the tokens that such a thread has asked for
    length_last.py    a lane takes vectors of one channel's tokens
    update.py         one token, and a state that holds those before it
    loading.py        several vectors with one wait
"""
