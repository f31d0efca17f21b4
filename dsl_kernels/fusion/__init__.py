"""Finds the layers that a model spells out in small ops, and runs each as one kernel.

models      walks a model, and offers each function that may be such a layer to the patterns
tracing     runs the function on stand-ins, which gives a `tape` of its steps
patterns    find their formula on the tape, test it by `probing`, and give a plan
sites       keep a plan for each kind of call and each state of the module
patches     put a site in one module's way, and keep it out of copies and pickles
    automatic   does the same to every model of a job, for `dsl-kernels run --fuse`
"""
