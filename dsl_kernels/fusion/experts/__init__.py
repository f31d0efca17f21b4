"""Replaces the code that sends each token through its chosen experts, whose weights are stacked.

What such code does depends on the router's ids, so it is traced with real ones, on a miniature of
the layer. Like a routine, it is then recognised by its results.

    miniature  the small sizes that stand for the layer's
    tracing    a tape of the code for one choice of ids, with its `sandbox`
    cores      finds the part of a tape that the op computes
    frame      the rest of the tape, such as a router, as steps that run at any size
    trial      requires one plan of many tapes
    plan       how that part becomes a call of the op
    site       serves eager calls
    compiled   serves calls that Dynamo traces
"""
