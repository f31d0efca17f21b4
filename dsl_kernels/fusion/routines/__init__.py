"""Replaces whole functions that loop over a sequence, such as the delta rule in PyTorch's ops.

A loop's tape is true of one length only, so no part of it can be run again, as a pattern's is. A
*routine* therefore stands for all of a function, and is recognised by the function's results.

    routine   what a routine states
    readings  which of a call's tensors may play which role
    tracing   a tape of the function at small sizes, and its values
    sizes     notice when the code tests them
    trial     finds the reading and the form that give those values
    site      serves eager calls
    compiled  serves calls that Dynamo traces, which it tries on their `likeness`

The routines themselves are in `delta_rule`, `mamba` and `convolution`.
"""

from dsl_kernels.fusion.routines import convolution, delta_rule, mamba

ROUTINES = delta_rule.SCAN, mamba.SCAN, mamba.STEP, convolution.WHOLE, convolution.STEP
