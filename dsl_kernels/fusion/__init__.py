"""Finds the layers that a model spells out in small ops, and runs each as one kernel.

models      walks a model, and offers each function that may be such a layer to the `patterns`
sandbox     runs the function among `spies`, so that all it learns from outside gets a guard
tracing     records on a `tape` what it does to `stand_ins` for its tensors and `symbols` for sizes
batches     tells which dimensions on the tape are the batch's
patterns    find their formula on the tape, check it numerically by `probing`, and give a rewrite
rewriting   turns the `guards` and the rewritten tape into one flat Python function
nesting     keeps the kernels of the fused functions that such a function calls
readers     tell whether anyone will read a result that a kernel does not make
sites       keep those functions, and trace again by `matching` when none of them fits a call
routines    replace whole functions that loop over a sequence, and have a map of their own
experts     replaces the code that runs a mixture's stacked experts, and has a map of its own
heads       takes a model's loss without its logits, and has a map of its own
patches     lead one module's calls to a site, and leave the module itself as it was
rebinding   copies a caller, so that it calls patches for its global and `local_functions`
huggingface has the names in transformers that the others rely on
automatic   fuses every model of a job, for `dsl-kernels run --fuse`
foresight   tells the runtime which kernels a model will need, so that they compile together
prospects   says what `fuse` does or would do for a model, for `explain` and `compare`
decoding    replays the decoding step of `generate` as a CUDA graph, and has a map of its own
"""
