"""Which kernel serves a call, or why none does. Pure functions over plain data.

Each op has a module or a package of its own, such as `norm` or `attention`. Most of them define:

    a call class  a frozen dataclass that describes one call, with no tensors
    decide        returns the `Spec` of the kernel for a call on a card, or a `Decline` with why
    grid          yields the specs that `dsl-kernels prewarm` compiles
    features      returns the values that a profile's rules can test
    plans         compute a launch's run-time parameters, such as its block and grid sizes
    arguments     the tuples and constants that the host and the kernels share

The other modules are shared between ops:

    spec                     `Spec` and `Decline`
    arch, gpu, cards         compile targets, a device's sizes, and the card that has both
    dtypes, sizes            dtype names and sizes, and integer rounding
    strided, order, overlap  strided layouts: indexing, dimension order and aliasing
    rows                     layouts and plans for the softmaxes, cross-entropy and the norms
    strided_rows             rows along any dimension, for top-k, sort, selection and cumsum
    histogram                the shared memory that radix selection needs
    expression               FlexAttention's score_mod and mask_mod as data
    profile                  the format of a card's profile; `profiles/` has the shipped ones
    wording                  the words for each feature, from which a rule's reason is made
    workload                 the format of a workload file
"""

from dsl_kernels.policy.spec import Decline, Spec

__all__ = ["Decline", "Spec"]
