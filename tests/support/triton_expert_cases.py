"""Seeded comparisons of routing and experts with the reference, for the interpreter and a real device."""

import torch

from tests.support.triton_cases import TOLERANCES, Side, bounds_for, compare, untouched
from ullage_kernels.gpu.experts import sorting
from ullage_kernels.gpu.kernels import GpuKernels
from ullage_kernels.operands import Experts, Matrix, Router
from ullage_kernels.scratch import Scratch

_SIGMOID = {"scoring": "sigmoid", "renormalize": True, "biased": True, "scale": 2.5}
ROUTER_CASES = {
    "mixtral": {"shape": (8, 512), "top_k": 2, "scoring": "softmax", "renormalize": True},
    "odd_sizes": {"shape": (61, 75), "top_k": 5, "scoring": "softmax", "renormalize": False, "scale": 3.0},
    "every_expert": {"shape": (3, 16), "top_k": 3, "scoring": "sigmoid", "renormalize": False},
    "the_most_experts": {"shape": (1024, 32), "top_k": 32, "counts": [4], **_SIGMOID},
    "groups": {
        "shape": (256, 32),
        "top_k": 8,
        "group_count": 8,
        "top_group_count": 4,
        "counts": [9],
        **_SIGMOID,
    },
    "odd_groups": {"shape": (15, 40), "top_k": 3, "group_count": 3, "top_group_count": 2, **_SIGMOID},
    "every_group": {"shape": (12, 40), "top_k": 4, "group_count": 4, "top_group_count": 4, **_SIGMOID},
    "float32_weights": {"shape": (6, 256), "top_k": 2, "weight_dtype": torch.float32, **_SIGMOID},
    "offset_and_scaled": {
        "shape": (9, 512),
        "top_k": 3,
        "scoring": "softmax",
        "renormalize": True,
        "extras": True,
    },
}
# The count of experts, top-k, hidden size, units, activation, the token counts, and if gated and biased.
EXPERT_CASES = {
    "odd_sizes": (5, 3, 75, 41, "silu", [1, 2, 47]),
    "more_than_a_tile_each": (3, 2, 272, 136, "gelu_tanh", [130]),
    "most_experts_idle": (40, 1, 32, 16, "relu", [1, 18]),
    "clamped_with_biases": (3, 2, 40, 24, "clamped_swiglu", [1, 30], True, True),
    "ungated": (3, 2, 24, 41, "relu2", [1, 30], False, False),
}


def router_of(side, values, bias=None, weight_dtype=None, offsets=None, **options):
    format = weight_dtype or side.kernels.bounds.weight_dtype
    matrix = side.kernels.matrix(side.reserve, "", tuple(values.shape), format, bias=offsets is not None)
    side.kernels.store(matrix, 0, values)
    if offsets is not None:
        matrix.bias.copy_(offsets)
    router = Router(matrix=matrix, selection_bias=side.copy(bias), **options)
    side.kernels.reserve_scratch(router)
    return router


def routed(side, router, x):
    ids, weights = (side.reserve("", (len(x), router.top_k), dtype) for dtype in (torch.int32, torch.float32))
    side.kernels.route(side.activations(x), router, ids, weights)
    return ids, weights


def compare_routing(device, dtype, *, shape, counts=(1, 66), biased=False, extras=False, **options):
    """The tolerance is float32's whatever the dtype, so logits that were rounded to 16 bits would fail."""

    def work(side, draw, choices):
        parts = {"offsets": draw(shape[0]), "expert_scales": side.copy(draw(shape[0]))} if extras else {}
        router = router_of(
            side, draw(*shape) / 8, draw(shape[0]) / 4 - 1 if biased else None, **parts, **options
        )
        for count in counts:
            x = draw(count, shape[1])
            if count > 3:
                x[1, -1], x[3, 0] = torch.nan, torch.inf
            ids, weights = routed(side, router, x)
            finite, ids = x.isfinite().all(dim=1), ids.cpu()
            assert all(len(set(row) & set(range(shape[0]))) == router.top_k for row in ids.tolist())
            yield from (ids[finite], weights)

    compare(work, bounds_for(dtype, max_tokens=max(counts)), device, TOLERANCES[torch.float32])


def compare_tied_routing(device, dtype):
    """Logits are 0, whose sigmoid is exactly a half, and biases are quarters: experts and groups tie."""

    def work(side, draw, choices):
        for group_count, top_group_count in [(1, 1)] + [(6, 2)] * 6:
            groups = {"group_count": group_count, "top_group_count": top_group_count}
            bias = (draw(18) * 0.7).round() / 4
            router = router_of(
                side, draw(18, 16), bias, top_k=4, scoring="sigmoid", renormalize=False, **groups
            )
            yield from routed(side, router, torch.zeros(1, 16))

    compare(work, bounds_for(dtype), device, TOLERANCES[torch.float32])


def check_routing_past_a_broken_bias(device, dtype):
    """Ids become addresses, so no checkpoint may put them out of range."""
    side = Side(GpuKernels, bounds_for(dtype), device)
    options = {"top_k": 5, "scoring": "sigmoid", "renormalize": True, "group_count": 3, "top_group_count": 2}
    for value in (torch.nan, torch.inf, -torch.inf):
        router = router_of(side, torch.ones(9, 16), torch.full((9,), value), **options)
        (ids,) = routed(side, router, torch.ones(1, 16))[0].tolist()
        assert len(set(ids) & set(range(9))) == 5, (value, ids)


def check_sorting(device, token_count):
    """The two extremes of routing, then a random one, in scratch that the one before has filled."""
    side, expert_count, top_k, tile_size = Side(GpuKernels, bounds_for(torch.float16), device), 7, 3, 16
    scratch = Scratch(side.reserve)
    sorting.reserve_scratch(scratch, token_count * top_k, expert_count, tile_size)
    scattered = torch.rand(token_count, expert_count, generator=torch.Generator().manual_seed(0)).argsort()
    even = torch.arange(token_count * top_k).view(-1, top_k) % expert_count
    for ids in (even, scattered[:1, :top_k].repeat(token_count, 1), scattered[:, :top_k]):
        tiles = sorting.sort_by_expert(scratch, side.copy(ids.int()), expert_count, tile_size)
        wanted_experts, wanted = [], []
        for expert in range(expert_count):
            own = (ids.flatten() == expert).nonzero().flatten().tolist()
            wanted += own + [-1] * (-len(own) % tile_size)
            wanted_experts += [expert] * -(-len(own) // tile_size)
        empty = [-1] * (tiles.tile_count - len(wanted_experts))
        assert tiles.experts[: tiles.tile_count].tolist() == wanted_experts + empty
        assert tiles.assignments[: len(wanted)].tolist() == wanted
    assert side.guards_hold()


def experts_of(side, draw, dtype, count, top_k, hidden_size, units, activation, gated=True, bias=False):
    shape = (count, (1 + gated) * units, hidden_size)
    gate_up = side.kernels.matrix(side.reserve, "", shape, dtype, gated=gated, bias=bias)
    down = side.kernels.matrix(side.reserve, "", (count, hidden_size, units), dtype, bias=bias)
    for stack in (gate_up, down):
        if bias:
            stack.bias.copy_(draw(count, stack.rows))
        for expert in range(count):
            side.kernels.store(
                stack.of_expert(expert), 0, draw(stack.rows, stack.columns) / stack.columns**0.5
            )
    experts = Experts(count=count, top_k=top_k, gate_up=gate_up, down=down, activation=activation)
    side.kernels.reserve_scratch(experts)
    return experts


def mixed(side, draw, experts, ids, x):
    out, weights = side.blank(*x.shape), side.copy(draw(len(ids), experts.top_k))
    side.kernels.mix_experts(side.activations(x), experts, side.copy(torch.tensor(ids).int()), weights, out)
    return out


def compare_experts(device, dtype, count, top_k, hidden_size, units, activation, token_counts, *form):
    """Random routings, then the largest step with every token on the same experts. One token is NaN."""

    def work(side, draw, choices):
        experts = experts_of(side, draw, dtype, count, top_k, hidden_size, units, activation, *form)
        routings = [[choices.sample(range(count), top_k) for _ in range(size)] for size in token_counts]
        for ids in [*routings, routings[-1][:1] * token_counts[-1]]:
            x = draw(len(ids), hidden_size)
            x[1:2, 0] = torch.nan
            yield mixed(side, draw, experts, ids, x)

    compare(work, bounds_for(dtype, max_tokens=token_counts[-1]), device, TOLERANCES[dtype])


def check_order_of_sums(device, dtype):
    """Three equal experts, weighted 2**30, -2**30 and 1: only the order of `ids` decides if the 1 is lost."""
    side = Side(GpuKernels, bounds_for(dtype), device)
    experts = experts_of(side, torch.ones, dtype, 3, 3, 16, 16, "relu")
    ids = side.copy(torch.tensor([[2, 1, 0], [0, 2, 1]], dtype=torch.int32))
    weights = side.copy(torch.tensor([[2.0**30, -(2.0**30), 1], [1, 2.0**30, -(2.0**30)]]))
    out = side.blank(2, 16)
    side.kernels.mix_experts(side.activations(torch.ones(2, 16)), experts, ids, weights, out)
    assert out.tolist() == [[64] * 16, [0] * 16]


def compare_far_experts(device, dtype):
    """Experts that start past element 2**31 of their stack. The gaps between them are never touched."""

    def work(side, draw, choices):
        stride = 2**29 + 1024 if isinstance(side.kernels, GpuKernels) else 1024
        memory = untouched(5 * stride + 1024, dtype, side.device)
        stacks = []
        for rows, start, gated in ((32, 0, True), (16, 512, False)):
            values = memory.as_strided((6, rows, 16), (stride, 16, 1), start).copy_(draw(6, rows, 16) / 4)
            stacks.append(Matrix(rows, 16, gated, dtype, values, None))
        experts = Experts(count=6, top_k=2, gate_up=stacks[0], down=stacks[1], activation="silu")
        side.kernels.reserve_scratch(experts)
        yield mixed(side, draw, experts, [[5, 0], [4, 5]], draw(2, 16))

    compare(work, bounds_for(dtype), device, TOLERANCES[dtype])
