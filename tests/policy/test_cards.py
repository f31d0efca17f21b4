import json
import pickle

import pytest
import torch

from dsl_kernels import Op, Spec
from dsl_kernels.policy import arch, cards
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gated import GatedCall
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.runtime.dispatch import devices

SXM, PCIE = Card("sm_90a", "NVIDIA H100 80GB HBM3"), Card("sm_90a", "NVIDIA H100 PCIe")


def test_a_card_serves_as_its_targets_string():
    assert PCIE == "sm_90a" != Card("sm_80") and PCIE in arch.ROUTED and {"sm_90a": 1}[PCIE]
    assert f"{PCIE}" == json.loads(json.dumps(PCIE)) == "sm_90a"
    for spec in Spec.of("op", "float32", PCIE), Spec("op", "float32", (), SXM):
        assert type(spec.arch) is str and spec == Spec.of("op", "float32", "sm_90a")


def test_a_cache_tells_cards_of_one_target_apart():
    assert SXM != PCIE and len({SXM, PCIE, pickle.loads(pickle.dumps(PCIE))}) == 2


def test_a_card_has_the_sizes_given_or_those_of_its_name_or_the_usual_ones():
    assert Card("sm_90a", PCIE.name, Gpu(14, 1)).gpu == (14, 1)
    assert PCIE.gpu == (114, 232_448)
    assert SXM.gpu == Card("sm_90a").gpu == Card("sm_90a", "another").gpu == (132, 232_448)


@pytest.mark.parametrize("target", [*arch.TARGETS, arch.HOST])
def test_the_known_cards_include_all_that_run_a_targets_kernels(target):
    assert {card.arch for card in cards.known(target)} == {target}
    for older in arch.compatible(target):
        assert Card(target).gpu in {card.gpu for card in cards.known(older)}


def test_a_grid_that_depends_on_the_card_is_built_for_each_known_one():
    def decide(call, card):
        return Spec.of("tiled", "float32", card, tile=128 if card.gpu.multiprocessors > 120 else 64)

    unused = dict.fromkeys(["describe", "bind", "stock"], print)
    op = Op(
        name="tiled",
        call=GatedCall,
        decide=decide,
        grid=lambda card: [decide(None, card)],
        builder="none:build",
        **unused,
    )
    assert op.specs("sm_90a") == [decide(None, SXM), decide(None, PCIE)]


@pytest.mark.gpu
def test_a_devices_card_has_its_own_sizes():
    card, found = devices.card(torch.device("cuda", 0)), torch.cuda.get_device_properties(0)
    assert card.name == found.name
    assert card.gpu == (found.multi_processor_count, found.shared_memory_per_block_optin)
    assert card.gpu.shared_bytes == Card(card.arch).gpu.shared_bytes
