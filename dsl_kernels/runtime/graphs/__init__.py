"""Routing inside `torch.compile` and `torch.export`.

A traced program makes no dispatcher call for a hook to intercept, so its graph is rewritten:

    sites.py      finds an op's calls in a graph, and asks the op's policy about each
    inlining.py   inlines the PyTorch functions that contain such a call
    stand_ins.py  puts the op's custom ops in the place of a call
    guards.py     ties a compiled graph to the state of the switch that it was compiled for
    inductor.py   does all this to each graph that `torch.compile` hands to Inductor
    timers.py     keeps our hooks out of what Inductor times in order to choose
    export.py     rewrites an exported program, when its user asks
"""
