"""The gated delta rule on tensor cores. For each token, with S a state of [key size, value size]:

    S = exp(g) S      z = v - S.T k      S += beta k z.T      o = S.T q

Here q and k are normalised and q is scaled. The kernels multiply them as they come, and fold each
row's factor, rq or rk, into float32 results. In a chunk of 64 tokens, let y be the running sum of
g, D[i, j] = exp(y[i] - y[j]) for i >= j, and w = beta rk. None of these depends on the state:

    T = inverse of (I + the part of rk[i] D[i, j] w[j] (K @ K.T) that is below the diagonal)
    P = rq[i] D[i, j] w[j] (Q @ K.T)
    read = -exp(y) rk      query = exp(y) rq      write = exp(y[-1] - y) w      decay = exp(y[-1])

So one kernel prepares them for all chunks at once, and a scan then takes the chunks in order:

    Z = T @ (V + read K @ S)      O = query Q @ S + P @ Z      S = decay S + K.T @ (write Z)

The backward prepares again, and replays the scan for Z and each chunk's S. Beside that runs a scan
from the last chunk to the first, and then `gradients` takes all chunks at once:

    dZ = P.T @ dO + write K @ dS      dV = T.T @ dZ
    dS = decay dS + Q.T @ (query dO) + K.T @ (read dV)

Mamba-2's scan has z = v. Its `erasure` of 0 makes `read` 0 and T the identity.

    chunks       where sequences and chunks lie
    tiles        their rows in shared memory
    pair         Q and K, where a block takes one chunk
    gates        y, rq, rk and w
    prepare      the first kernel, with `inverse`
    scan         the second kernel, with `pipeline` and `state`
    recurrences  what a scan does with one chunk
    gradients    the last kernel of the backward, with `shares`
    step         the kernel for a single token
"""
