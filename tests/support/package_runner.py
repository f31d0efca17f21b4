"""Runs packages with PyTorch's own loader, in a process with no compiler and no dsl-kernels.

Each line of standard input names a package and a file of runs, and gets a file of results back.
"""

import json
import os
import sys

import torch
from loaded import library_paths
from torch.profiler import profile


def results_of(model, args, autocast=None, graph=False):
    device = args[0].device.type
    with torch.autocast(device, autocast, enabled=bool(autocast)), profile() as profiler:
        try:
            outputs = replayed(model, args) if graph else model(*args)
        except RuntimeError as error:
            return {"error": str(error)}
        if device == "cuda":
            torch.cuda.synchronize()
    ran = [event.name for event in profiler.events()]
    return {"outputs": list(outputs), "ran": ran, "libraries": library_paths()}


def replayed(model, args):
    """Capture fails unless every launch is on the capturing stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model(*args)
    graph.replay()
    return outputs


if __name__ == "__main__":
    sys.modules.update(dsl_kernels=None, cutlass=None, tvm_ffi=None)
    from torch._inductor import aoti_load_package, config

    config.cpp.vec_isa_ok = False  # Or the loader itself would try the CPU with a compiler.
    for line in sys.stdin:
        package, runs, results = json.loads(line)
        model = aoti_load_package(package, run_single_threaded=True)
        path, os.environ["PATH"] = os.environ["PATH"], ""
        torch.save([results_of(model, **run) for run in torch.load(runs)], results)
        os.environ["PATH"] = path
        print(json.dumps(model.get_metadata()), flush=True)
