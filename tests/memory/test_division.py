"""One budget among several models, each with 1 GiB of buffers and blocks of 1 MiB."""

import random
from dataclasses import replace as replace_field

import pytest
from msgspec.structs import replace

from tests.memory.test_sizing import hybrid, sizing
from ullage.config.limits import GIB, MIB
from ullage.memory import host
from ullage.memory.device import ShortOfMemoryError
from ullage.memory.division import Claim, divide
from ullage.memory.neighbours import explained
from ullage.messages.engine import Neighbour
from ullage_protocol.model_status import Holding

# Triton, the gateway and the margin; and a model's buffers, processes and queue.
COMMON_MIB, OWN_MIB = 250 + 256, 1024 + 350 + 300 + 128


def limited(whole, **limits):
    return replace_field(whole, limits=replace(whole.limits, **limits))


def pools_mib(budget_mib, *sizings, copy_count=1):
    division = divide(
        budget_mib * MIB, [Claim("m", each, True, budget_mib * MIB, copy_count) for each in sizings]
    )
    return [portion.share.pool_bytes // MIB for portion in division.portions]


def test_each_has_one_full_request_and_an_equal_part_of_the_rest():
    budget_mib = COMMON_MIB + 2 * OWN_MIB + 33 + 129 + 1000
    assert pools_mib(budget_mib, sizing(context=512), sizing(context=2048)) == [533, 629]


def test_what_one_cannot_use_goes_to_the_other_and_a_pool_set_by_hand_is_kept():
    budget_mib = COMMON_MIB + 2 * OWN_MIB + 1000
    assert pools_mib(budget_mib, sizing(context=16), sizing()) == [257, 743]
    assert pools_mib(budget_mib, sizing(num_gpu_blocks_override=899), sizing()) == [900, 100]


def test_only_an_unset_context_is_lowered():
    budget_mib = COMMON_MIB + 2 * OWN_MIB + 129 + 50
    assert pools_mib(budget_mib, sizing(context=2048, max_model_len=2048), sizing(context=2048)) == [129, 50]


def test_a_pool_set_by_hand_is_not_counted_as_smaller_than_it_will_be():
    assert pools_mib(COMMON_MIB + 2 * OWN_MIB + 500, sizing(num_gpu_blocks_override=899), sizing())[0] == 900


def test_on_a_gpu_no_share_passes_a_models_own_budget():
    claims = [Claim("m", sizing("cuda"), True, budget_mib * MIB) for budget_mib in (9000, 2636)]
    assert [each.share.pool_bytes // MIB for each in divide(9000 * MIB, claims).portions] == [3828, 100]


def test_each_instance_is_counted():
    assert pools_mib(COMMON_MIB + 3 * OWN_MIB + 300, sizing(), copy_count=3) == [100]


def test_on_a_gpu_each_has_its_own_context_and_margin():
    assert pools_mib(2 * (1000 + 1536) + 400, sizing("cuda"), sizing("cuda")) == [200, 200]


@pytest.mark.parametrize("seed", range(50))
def test_every_model_then_plans_its_whole_share_in_any_order_of_loading(seed):
    generator = random.Random(seed)
    sizings = [sizing(context=generator.choice([64, 2048, 8192]), gateway_bytes=384 * MIB) for _ in range(3)]
    sizings = [limited(each, max_grammar_bytes=192 * MIB) for each in sizings]
    budget_bytes = (COMMON_MIB + 3 * OWN_MIB + generator.randrange(20, 4000)) * MIB
    division = divide(budget_bytes, [Claim("m", each, True, budget_bytes) for each in sizings])
    assert division.total_bytes <= budget_bytes
    for claim, fixed_bytes, share in generator.sample(division.portions, 3):
        own = limited(claim.sizing, max_pool_bytes=share.pool_bytes, max_grammar_bytes=share.grammar_bytes)
        plan = own.plan(budget_bytes, capped=True)
        assert plan.block_count == share.pool_bytes // MIB - 1
        budget_bytes -= fixed_bytes + share.pool_bytes + plan.limits.max_grammar_bytes


def test_a_share_never_takes_away_a_context_that_was_set():
    own = limited(sizing(context=2048, max_model_len=2048), max_pool_bytes=10 * MIB)
    assert own.plan(10 * GIB, capped=True).block_count == 128


def test_a_neighbours_processes_are_not_ours_and_its_empty_queue_is_not_free(monkeypatch):
    monkeypatch.setattr(host, "tree_pss_bytes", {1: 900 * MIB, 2: 400 * MIB}.get)
    memory = host.HostMemory(1, GIB, 0, [Neighbour("other", False, 2, Holding(528 * MIB, ()))])
    assert (memory.used_bytes(), memory.budget_bytes()) == (500 * MIB, 496 * MIB)


def test_a_refusal_names_who_holds_the_memory_and_not_a_smaller_model():
    with pytest.raises(ShortOfMemoryError) as refusal:
        sizing().plan(GIB, capped=True)
    assert "smaller model" in explained(refusal.value, [])
    message = explained(refusal.value, [Neighbour("big", False, 2, Holding(3 * GIB, ()))])
    assert "`big` holds 3.00 GiB" in message and "smaller model" not in message


def test_recurrent_states_are_sized_for_each_copys_part_of_the_room():
    budget_bytes = (COMMON_MIB + 2 * (OWN_MIB + 20 + 3000)) * MIB
    division = divide(budget_bytes, [Claim("m", hybrid(), True, budget_bytes, 2)])
    share = division.portions[0].share
    assert (share.sequence_count, share.pool_bytes, division.total_bytes) == (50, 2000 * MIB, budget_bytes)
