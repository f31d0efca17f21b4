"""Lets `generate` replay its programs on the CPU, where nothing can be captured."""

import functools

from dsl_kernels.fusion.decoding import graphs


class EagerGraph:
    """Runs the program anew at each launch. The model's Python stays out, as with a real graph."""

    pool = None

    def __init__(self, run, device):
        self.launch = run

    def join(self):
        pass


def install(setattr=setattr):
    replace = functools.partial(setattr, graphs)
    replace("DEVICE_TYPE", "cpu")
    replace("Graph", EagerGraph)
