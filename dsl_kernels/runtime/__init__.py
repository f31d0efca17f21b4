"""Carries a call from PyTorch's dispatcher to a loaded kernel. It knows no op by name.

    dispatch/    intercepts a call, and chooses between a kernel and stock PyTorch
    records/     derives a launch and an autograd node from an op's launch record
    resolving/   finds that kernel in a bundle or a cache, and loads it
    compiling/   makes a kernel that no cache has
    reporting/   counts and records calls
    explaining/  says how a call would be served
    native/      repeats the choices of `dispatch/` in C++
    graphs/      routes calls under `torch.compile`
    packages/    routes calls in exported programs that run without Python

The modules beside this one are used by all of those.
"""
