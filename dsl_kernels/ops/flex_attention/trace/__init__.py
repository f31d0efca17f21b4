"""From a user's score_mod or mask_mod to an expression and its run-time arguments.

`mods` runs the function on the proxies of a `tape`. For a tape that is new, `replay` applies the
rules of `elementwise` and `indexing` to its steps, and those build the expression out of `values`.
`programs` narrows its integers for the call's sizes. A function that may be `prying` into what its
arguments are gets real tensors, from `disguise`, and Dynamo's answers, from `compiling`.
"""

from dsl_kernels.ops.flex_attention.trace.errors import UnsupportedMod
from dsl_kernels.ops.flex_attention.trace.mods import Traced, trace_mask_mod, trace_score_mod
from dsl_kernels.ops.flex_attention.trace.tape import Setting

__all__ = ["Setting", "Traced", "UnsupportedMod", "trace_mask_mod", "trace_score_mod"]
