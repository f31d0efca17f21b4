"""`dsl-kernels compare`: runs a script as stock and with us, and says whether that helped.

The command's own process imports no torch:

    command    the options, and the two runs
    sides      starts a side's process with a `Plan`, and reads its `Outcome`, both in `messages`
    findings   sets the two outcomes side by side, with `agreement` and `advice`
    text       puts the findings into words

Each side is a new process:

    side       prepares it, runs the script, and reports
    watching   notices the script's calls that may be steps, without changing what `fuse` sees
    timing     keeps a timed `series` of each, and decides which one counts and when to stop
    samples    keeps a few of the values that the script computes
    memory     keeps its peak, however often the script resets PyTorch's
    profiling  profiles our side's last steps, and `gpu_time` says where their time went
"""
