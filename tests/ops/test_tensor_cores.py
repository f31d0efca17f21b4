"""The tensor-core toolkit makes a whole product with no help from any op."""

from contextlib import closing

import pytest
import torch

from dsl_kernels import Spec, stream
from dsl_kernels.cache import Entry, Key
from dsl_kernels.runtime.compiling import linker, sources
from dsl_kernels.runtime.compiling.compiler import Compiler
from dsl_kernels.runtime.dispatch import devices
from dsl_kernels.runtime.resolving import loader

BUILDER = "tiny_products:build"


@pytest.fixture(scope="module")
def compiled():
    with closing(Compiler()) as compiler:
        yield lambda family, dtype, arch: compiler.compile(
            BUILDER, Spec.of("product", dtype, arch, family=family)
        )


def test_the_toolkit_knows_nothing_of_attention():
    used = sources.dependencies(BUILDER)
    assert "dsl_kernels.ops.device.tensor_cores.tma" in used
    assert [name for name in used if "attention" in name] == []


@pytest.mark.parametrize(
    ("family", "arch", "name"),
    [("wgmma", "sm_90a", b"Persistent"), ("mma", "sm_80", b"Synchronous")],
)
def test_a_product_compiles(compiled, family, arch, name):
    code = compiled(family, "bfloat16", arch)
    assert name in code and f"-arch {arch}".encode() in code


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["wgmma", "mma"])
def test_a_product_is_right(compiled, family, dtype):
    device = torch.device("cuda", 0)
    arch = devices.card(device).arch
    if family == "wgmma" and arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    code = compiled(family, dtype, arch)
    kernel = loader.load(linker.link(Entry(Key(family, {}), code, linked=False)))

    # The last has ragged edges, several tiles for each block, and more steps than stages.
    for m, n, k in (64, 64, 64), (1, 3, 8), (200, 131, 456):
        # Sums of small integers are exact in any order.
        a, b = (torch.randint(-4, 5, (rows, k), device=device) for rows in (m, n))
        a, b = a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype))
        c = torch.full((m + 1, n), torch.nan, device=device)
        kernel((a.data_ptr(), b.data_ptr(), c.data_ptr(), m, n, k), stream(device.index))
        assert torch.equal(c[:m].double(), a.double() @ b.double().T)
        assert c[m].isnan().all()
