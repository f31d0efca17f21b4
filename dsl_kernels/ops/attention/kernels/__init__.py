"""The attention kernels. Only compile workers import these.

A kernel is compiled for each dtype, padded head size, kind of mask and family, with or without
dropout, and a backward also for each set of gradients. All lengths and strides are run-time values.

    long    For many queries, in `forward/long_query.py`. A first launch classifies the mask's
            128 x 128 tiles as empty, full or partial, and packs the partial ones into bits. With no
            mask, heads that share a key head and have few queries are packed into one longer head.
    short   For up to 16 queries, or so few that `long` would leave most of the GPU idle, in
            `forward/short_query.py`. A second launch merges the blocks' partial results.
    window  For up to 64 queries and keys with head sizes up to 64. It has a backward of its own.

`backward/` serves `long` and `short`. It reads the bits that the forward packed, so the caller may
change a boolean mask between the passes. An additive mask whose keys are not adjacent in memory, as
T5's bias is, is first copied. A large call also copies a shared 16-bit mask with unaligned rows.

Two other designs were measured. At head size 64, multiplying the next tile's scores during softmax
gains nothing. Keeping an earlier row maximum until the probabilities overflow is faster on flat
scores, but slower on peaked ones, and it rounds a dominant probability that should be exactly 1.
"""
