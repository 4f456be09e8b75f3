"""The CPU router and experts against the reference set, and against themselves in other batches."""

import math

import pytest
import torch

from tests.kernels.test_cpu_kernels import (
    FORMATS,
    assert_same_bits,
    both,
    build,
    each_format,
    stored,
    stored_stack,
)
from ullage_kernels.operands import Experts, Router

ROUTERS = {
    "softmax": (32, {"top_k": 8, "scoring": "softmax", "renormalize": False}),
    "renormalized": (7, {"top_k": 7, "scoring": "softmax", "renormalize": True}),
    "single": (1, {"top_k": 1, "scoring": "sigmoid", "renormalize": False}),
    "biased": (45, {"top_k": 3, "scoring": "sigmoid", "renormalize": True, "scale": 2.5, "biased": True}),
    "grouped": (
        40,
        {"top_k": 6, "scoring": "sigmoid", "renormalize": True, "biased": True}
        | {"group_count": 8, "top_group_count": 3},
    ),
    "largest": (
        1024,
        {"top_k": 32, "scoring": "softmax", "renormalize": True, "group_count": 512, "top_group_count": 16},
    ),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def routed(kernels, x, values, selection_bias, options, logit_bias=None):
    """Each token's ids and weights, after checking that nothing was written around them."""
    options = dict(options)
    bias = selection_bias if options.pop("biased", False) else None
    router = Router(matrix=stored(kernels, values, logit_bias), selection_bias=bias, **options)
    kernels.reserve_scratch(router)
    ids = torch.full((len(x) + 2, router.top_k), -7, dtype=torch.int32)
    weights = ids.float()
    kernels.route(x, router, ids[1:-1], weights[1:-1])
    assert (ids[[0, -1]] == -7).all()
    assert (weights[[0, -1]] == -7).all()
    return ids[1:-1], weights[1:-1]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_routing_matches_the_reference(router, tied):
    count, options = ROUTERS[router]
    x, values, bias = torch.randn(70, 45), torch.randn(count, 45) / 5, torch.randn(count) / 4
    if tied:  # each logit is exactly -1, 0 or 1
        x, values = torch.eye(70, 45), torch.randint(-1, 2, (count, 45)).float()
        bias = torch.randint(2, (count,)) / 8
    actual, expected = (routed(kernels, x, values, bias, options) for kernels in both())
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_a_routers_bias_and_expert_scales_match_the_reference():
    x, values, bias, scales = torch.randn(70, 45), torch.randn(9, 45) / 5, torch.randn(9), torch.rand(9)
    options = {"top_k": 3, "scoring": "softmax", "renormalize": True, "expert_scales": scales}
    actual, expected = (routed(kernels, x, values, None, options, bias) for kernels in both())
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("router", ROUTERS)
def test_a_row_that_is_not_finite_gets_distinct_experts_and_nan_weights(router):
    count, options = ROUTERS[router]
    x, values, bias = torch.randn(40, 45), torch.randn(count, 45) / 5, torch.randn(count) / 4
    x[:, 1], values[:, 1], values[-1, 1] = 0, 0, 4
    clean_ids, clean_weights = routed(build(thread_count=1), x[5:], values, bias, options)
    x[:3, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    x[3:5, 1] = torch.tensor([3e38, -3e38])  # only the last expert's logit overflows
    ids, weights = routed(build(), x, values, bias, options)
    assert weights[:5].isnan().all()
    assert all(len(set(row) & set(range(count))) == options["top_k"] for row in ids.tolist())
    assert_same_bits(ids[5:], clean_ids)
    assert_same_bits(weights[5:], clean_weights)


def random_weights(count, width, units):
    return torch.randn(count, 2 * units, width) / width**0.5, torch.randn(count, width, units) / units**0.5


def stored_experts(kernels, weights, top_k, format, activation="silu", biases=(None, None)):
    gate_up = stored_stack(
        kernels, weights[0], format, biases[0], gated=weights[0].shape[1] > weights[1].shape[2]
    )
    down = stored_stack(kernels, weights[1], format, biases[1])
    experts = Experts(count=len(weights[0]), top_k=top_k, gate_up=gate_up, down=down, activation=activation)
    kernels.reserve_scratch(experts)
    return experts


def uneven_choices(token_count, count, top_k):
    """Ids and weights in no order, in which some experts are crowded and some have one token or none."""
    ids = torch.multinomial(0.5 ** torch.randperm(count).expand(token_count, -1), top_k).int()
    return ids, torch.rand(token_count, top_k)


def mixed(kernels, x, experts, ids, weights):
    fenced = torch.full((len(x) + 2, x.shape[1]), 7.0)
    kernels.mix_experts(x, experts, ids, weights, fenced[1:-1])
    assert (fenced[[0, -1]] == 7).all()
    return fenced[1:-1]


@each_format
@pytest.mark.parametrize(
    ("count", "top_k", "width", "units", "activation"),
    [(1, 1, 1, 1, "relu"), (13, 3, 45, 77, "gelu_tanh"), (8, 8, 160, 64, "silu")],
)
def test_experts_match_the_reference(format, count, top_k, width, units, activation):
    weights = random_weights(count, width, units)
    sets = [(each, stored_experts(each, weights, top_k, format, activation)) for each in both(max_tokens=131)]
    cases = [uneven_choices(token_count, count, top_k) for token_count in (1, 2, 7, 131)]
    same_experts = cases[0][0].repeat(131, 1), cases[-1][1]
    for ids, shares in *cases, same_experts:
        x = torch.randn(len(ids), width)
        actual, expected = (mixed(kernels, x, experts, ids, shares) for kernels, experts in sets)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@each_format
@pytest.mark.parametrize(
    ("activation", "rows"), [("clamped_swiglu", 42), ("relu2", 21)], ids=["gated", "ungated"]
)
def test_experts_with_biases_match_the_reference(format, activation, rows):
    gate_up, down = random_weights(5, 45, 21)
    weights, biases = (gate_up[:, :rows], down), (torch.randn(5, rows), torch.randn(5, 45))
    sets = [(each, stored_experts(each, weights, 2, format, activation, biases)) for each in both()]
    for token_count in 1, 40:
        x, choices = torch.randn(token_count, 45), uneven_choices(token_count, 5, 2)
        actual, expected = (mixed(kernels, x, experts, *choices) for kernels, experts in sets)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@each_format
def test_a_token_has_the_same_bits_in_any_crowd_and_on_any_threads(format):
    weights, x = random_weights(11, 301, 150), torch.randn(300, 301)
    ids, shares = uneven_choices(len(x), 11, 4)
    kernels = build()
    whole = mixed(kernels, x, stored_experts(kernels, weights, 4, format), ids, shares)
    for thread_count in 1, 2, 3:
        kernels = build(thread_count=thread_count)
        experts = stored_experts(kernels, weights, 4, format)
        for token_count in 1, 1, 2, 3, 6, 16, 67, 300:
            rows = torch.randperm(len(x))[:token_count]
            assert_same_bits(mixed(kernels, x[rows], experts, ids[rows], shares[rows]), whole[rows])


def test_a_tokens_experts_are_added_in_the_order_of_its_ids():
    kernels, format = build(), FORMATS["float16"]
    experts = stored_experts(kernels, (torch.ones(3, 2, 1), torch.ones(3, 1, 1)), 3, format, "relu")
    ids = torch.tensor([[0, 1, 2], [0, 2, 1]]).int()
    shares = torch.tensor([2.0**30, -(2.0**30), 1.0])[ids]  # the 1 survives only if it is added last
    assert mixed(kernels, torch.ones(2, 1), experts, ids, shares).flatten().tolist() == [1, 0]


@each_format
def test_a_poisoned_token_or_weight_spoils_that_token_only(format):
    kernels, x = build(), torch.randn(9, 45)
    experts = stored_experts(kernels, random_weights(5, 45, 20), 2, format)
    ids, shares = uneven_choices(len(x), 5, 2)
    clean = mixed(kernels, x, experts, ids, shares)
    x[0, 3], x[1, 44], shares[2, 1] = math.nan, math.inf, math.nan
    spoilt = mixed(kernels, x, experts, ids, shares)
    assert not spoilt[:3].isfinite().any()
    assert_same_bits(spoilt[3:], clean[3:])
