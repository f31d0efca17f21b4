"""Traces functions, compiles them with the real compiler, and compares with PyTorch."""

import operator
import random

import cutlass
import pytest
import torch
from cutlass import Float32, Int32, Int64, cute
from mod_cases import cases
from mod_probe import GRID, compile_probe, evaluate, expected, scores, trace

from dsl_kernels.ops.flex_attention.evaluate import evaluate as in_torch
from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction

CASES = cases()


def assert_close(actual, wanted, tolerance=2e-5, name=""):
    torch.testing.assert_close(
        actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m: f"{name}: {m}"
    )


@pytest.fixture(scope="module")
def results():
    return dict(zip(CASES, evaluate(CASES.values()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(results, name):
    assert_close(results[name], expected(CASES[name]))


@pytest.mark.parametrize("name", CASES)
def test_the_fallback_computes_the_same_from_the_expression(results, name):
    b, h, q, kv = torch.meshgrid(*(torch.arange(n).int() for n in GRID), indexing="ij")
    inputs = {"score": scores(), "b": b, "h": h, "q": q, "kv": kv}
    values = in_torch(trace(CASES[name]).bound(), torch.device("cpu"), **inputs)
    assert_close(values.float().expand(GRID), results[name])


@pytest.mark.gpu
def test_matches_pytorch_on_the_gpu():
    on_gpu = cases("cuda")
    for (name, mod), actual in zip(CASES.items(), evaluate(on_gpu.values(), "cuda"), strict=True):
        tolerance = 1e-3 if "tanh(" in trace(mod).expression else 5e-5
        assert_close(actual, expected(mod), tolerance, name)


def random_mod(rng):
    tables = [
        torch.tensor([rng.randint(-9, 9) for _ in range(9)]).to(dtype)
        for dtype in (torch.int8, torch.uint8, torch.int16, torch.int64, torch.float32)
    ]
    binary = [operator.add, operator.sub, operator.mul, torch.minimum, torch.maximum]
    dividing = [operator.floordiv, operator.mod, operator.truediv, torch.fmod]
    comparisons = [operator.lt, operator.ge, operator.eq, operator.ne]

    def tree(depth):
        if depth == 0:
            i = rng.randrange(5)
            return lambda inputs: inputs[i]
        x, y, z = (tree(rng.randrange(depth) if i else depth - 1) for i in range(3))
        number = rng.choice([-7, -2, -1, 1, 3, 4, 0.5, -2.5])
        op, divide, compare = map(rng.choice, (binary, dividing, comparisons))
        table, dtype = rng.choice(tables), rng.choice([torch.int32, torch.int64, torch.float64])
        return rng.choice(
            [
                lambda v: op(x(v), y(v)),
                lambda v: number - x(v),
                lambda v: x(v) * number,
                lambda v: divide(x(v), number),
                lambda v: divide(x(v), torch.where(y(v) == 0, 3, y(v))),
                lambda v: torch.where(compare(x(v), y(v)), z(v), number),
                lambda v: compare(x(v), number) * y(v),
                lambda v: table[x(v).long() % 18 - 9],
                lambda v: x(v).to(dtype).abs(),
            ]
        )

    root = tree(4)
    return lambda s, b, h, q, kv: root((s, b, h, q, kv))


def test_random_expressions_match_pytorch():
    mods = [random_mod(random.Random(seed)) for seed in range(24)]
    for mod, actual in zip(mods, evaluate(mods), strict=True):
        assert_close(actual, expected(mod), name=trace(mod).expression)


def test_what_pytorch_refuses_is_harmless():
    table = torch.arange(-50.0, 50.0)[50:54]  # a read outside the slice would show
    empty, least = torch.empty(2, 0), torch.tensor(-(2**31), dtype=torch.int32)
    _, _, q, kv = torch.meshgrid(*map(torch.arange, GRID), indexing="ij")
    far = (q - kv) * 3
    zeros = torch.zeros(GRID)
    wanted = {
        lambda s, b, h, q, kv: table[(q - kv) * 3]: torch.where(far < 0, far + 4, far).clamp(0, 3),
        lambda s, b, h, q, kv: table[kv]: kv.clamp(max=3),
        lambda s, b, h, q, kv: table[least + q]: zeros,
        lambda s, b, h, q, kv: table[(s * 1e30).int()].clamp(0, 3) - table[(s * 1e30).int()]: zeros,
        lambda s, b, h, q, kv: empty[b, kv] + empty[b].sum(): zeros,
        lambda s, b, h, q, kv: q // (kv - kv) + q % (kv - kv) + q // 0: zeros,
        lambda s, b, h, q, kv: least // (q - q - 1).int(): zeros - 2**31,
    }
    for values, actual in zip(wanted.values(), evaluate(wanted), strict=True):
        assert_close(actual, values.float(), 0)


def test_one_kernel_serves_new_numbers_and_tensors():
    def mod_for(scale, divisor, table):
        return lambda s, b, h, q, kv: s * scale + (q - kv) // divisor + table[b].sum() + table[b, h]

    run = compile_probe([trace(mod_for(1.0, 2, torch.zeros(2, 8)))])
    for scale, divisor, length in [(0.5, 1, 5), (-3, 7, 6), (2.25, 2**31 - 1, 8)]:
        mod = mod_for(scale, divisor, torch.arange(length * 2.0).view(length, 2).T)
        assert_close(run([trace(mod)])[0], expected(mod))


def test_cpu_scalars_reach_a_gpu_kernel_by_value():
    scale, shift, flag = torch.tensor(1.5).half(), torch.tensor(2**40), torch.tensor(True)

    def mod(s, b, h, q, kv):
        return torch.where(flag & (q > 2), s * scale, (shift + q) % 7)

    traced = trace(mod, "cuda")
    assert "[" not in traced.expression
    run = compile_probe([traced])
    flag.fill_(False)
    assert_close(run([trace(mod, "cuda")])[0], expected(mod))
    flag.fill_(True)
    assert_close(run([trace(mod, "cuda")])[0], expected(mod))


def test_shared_work_is_reused_only_where_it_is_in_scope():
    traced = trace(CASES["alibi"])
    function = DeviceFunction(traced.expression, portable=True)

    @cute.jit
    def row(arguments, address: Int64, h: Int32, q: Int32):
        values = cute.make_tensor(cute.make_ptr(Float32, address), cute.make_layout(GRID[3]))
        function.hoist(arguments, h=h)
        for kv in cutlass.range(GRID[3]):
            if kv % 2 == 0:
                values[kv] = function(arguments, values[kv], 0, h, q, kv)
            else:
                values[kv] = function(arguments, values[kv], 0, h, q, kv)
            values[kv] += function(arguments, 0.0, 0, h, q, kv) * 0.0

    for _ in range(2):  # nor in another compile
        fake = function.fake_arguments(), Int64(0), Int32(0), Int32(0)
        compiled = cute.compile(row, *fake, options="--enable-tvm-ffi --gpu-arch sm_90a")
        values = scores()[0, 2, 4].clone()
        compiled(traced.arguments(), values.data_ptr(), 2, 4)
        assert_close(values, expected(CASES["alibi"])[0, 2, 4])


def test_points_that_share_a_loop_keep_their_own_values():
    traced = trace(CASES["nested loops"])
    function = DeviceFunction(traced.expression, portable=True)

    @cute.jit
    def row(arguments, address: Int64, h: Int32):
        values = cute.make_tensor(cute.make_ptr(Float32, address), cute.make_layout(GRID[3]))
        points = [(values[kv], h - 1, h, 4, kv) for kv in range(GRID[3])]
        results = function.values(arguments, points)
        for kv in cutlass.range_constexpr(GRID[3]):
            values[kv] = results[kv]

    fake = function.fake_arguments(), Int64(0), Int32(0)
    values = scores()[1, 2, 4].clone()
    compiled = cute.compile(row, *fake, options="--enable-tvm-ffi --gpu-arch sm_90a")
    compiled(traced.arguments(), values.data_ptr(), 2)
    assert_close(values, expected(CASES["nested loops"])[1, 2, 4])


def test_device_only_instructions_compile():
    names = ["soft cap", "padded", "alibi from h", "log", "sqrt", "rsqrt", "or_masks", "casts"]
    traces = [trace(CASES[name]) for name in names]
    assert callable(compile_probe(traces, on_gpu=True))


def test_says_which_inputs_it_uses():
    function = DeviceFunction(trace(CASES["alibi"]).expression)
    assert [function.uses(name) for name in ("score", "b", "h", "q", "kv")] == [1, 0, 1, 1, 1]
