"""Our autograd node round torch ops, so that it can be tested with no kernel and no GPU."""

from dsl_kernels import Spec, launcher
from dsl_kernels.runtime.op import CallerError


def launch(op, launch_record, backward, *args):
    """Runs a record whose results are all `Computed`, and raises what the router would."""
    spec = Spec.of(op, "float32", "host")
    try:
        return launcher(launch_record, None, spec, None, args[0].device, backward=backward)(*args)
    except CallerError as error:
        raise error.__cause__ from None
