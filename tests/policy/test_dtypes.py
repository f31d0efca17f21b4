import pytest

from dsl_kernels.policy import dtypes


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", "bf16 BF16 bfloat16 torch.bfloat16 BFloat16"),
        ("float16", "fp16 f16 half torch.half Float16"),
        ("float32", "fp32 f32 float torch.float torch.float32"),
        ("float64", "fp64 double"),
        ("int64", "long torch.int64"),
    ],
)
def test_spellings(name, spellings):
    assert {dtypes.parse(f" {spelling} ") for spelling in spellings.split()} == {name}


def test_every_dtype_that_a_job_can_record_reads_back():
    import torch

    names = {str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
    assert len(names) > 20
    for name in names:
        assert f"torch.{dtypes.parse(name)}" == name


@pytest.mark.parametrize("spelling", ["", "bfloat", "float17", "torch.", "tf32"])
def test_an_unknown_dtype_names_the_valid_ones(spelling):
    with pytest.raises(ValueError, match="float32, bfloat16, float16"):
        dtypes.parse(spelling)
