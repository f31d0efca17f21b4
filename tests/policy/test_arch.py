import pytest

from dsl_kernels.policy import Decline, arch
from dsl_kernels.policy.arch import Device


@pytest.mark.parametrize(
    ("device", "target"),
    [(Device(9, 0), "sm_90a"), (Device(10, 0), "sm_100f"), (Device(10, 3), "sm_100f")],
)
def test_hopper_and_sm10x_are_routed(device, target):
    assert arch.target(device) == target


@pytest.mark.parametrize(
    "device",
    [Device(8, 0), Device(8, 6), Device(8, 9), Device(11, 0), Device(12, 0), Device(12, 1)],
)
def test_other_known_devices_wait_for_an_opt_in_that_the_reason_spells_out(device):
    reason = arch.target(device).reason
    opted_in = arch.parse(reason.partition(f"{arch.OPT_IN_VARIABLE}=")[2].split()[0])
    assert arch.target(device, [opted_in]) == opted_in == arch.parse(str(device))


@pytest.mark.parametrize("device", [Device(7, 5), Device(10, 1), Device(13, 0)])
def test_unknown_devices_are_declined_whatever_is_opted_in(device):
    declined = arch.target(device, arch.TARGETS)
    assert isinstance(declined, Decline)
    assert str(device) in declined.reason


@pytest.mark.parametrize("spelling", ["sm_90", "sm90", "SM_90a", "9.0", "90", " 9.0a "])
def test_spellings_of_hopper(spelling):
    assert arch.parse(spelling) == "sm_90a"


@pytest.mark.parametrize("spelling", ["sm_100", "sm_100f", "sm_103a", "10.0", "10.3"])
def test_every_sm10x_means_the_portable_target(spelling):
    assert arch.parse(spelling) == "sm_100f"


@pytest.mark.parametrize("spelling", ["", "hopper", "sm_75", "sm_9", "9.0.0", "host"])
def test_a_bad_spelling_names_the_valid_ones(spelling):
    with pytest.raises(ValueError, match="sm_90a, sm_100f, sm_80"):
        arch.parse(spelling)


@pytest.mark.parametrize(("spelling", "target"), [("11.0", "sm_110f"), ("sm_121", "sm_121a")])
def test_thor_and_the_gb10_have_targets_of_their_own(spelling, target):
    assert arch.compatible(arch.parse(spelling)) == (target,)


def test_code_runs_on_later_minor_versions_only():
    assert arch.compatible("sm_89") == ("sm_89", "sm_86", "sm_80")
    assert arch.compatible("sm_80") == ("sm_80",)
    assert arch.compatible("sm_90a") == ("sm_90a",)
