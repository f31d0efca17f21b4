"""Finds the layers that a model spells out in small ops, and runs each as one kernel.

models      walks a model, and offers each function that may be such a layer to the patterns
tracing     runs the function on dummy tensors, and records its steps on a `tape`
patterns    find their formula on the tape, check it numerically by `probing`, and give a plan
batches     checks that what a trace of a small batch found is true of a large one
sites       cache a plan for each call signature and each state of the module
patches     redirect one module's calls to a site, and stay out of copies and pickles
automatic   fuses every model of a job, for `dsl-kernels run --fuse`
"""
