"""Seeded comparisons of the GPU set with the reference, shared by the interpreter and a real device.

The reference always runs on the CPU, in float32, on the same rounded inputs.
"""

import math
import random
import tempfile
from dataclasses import replace
from itertools import accumulate

import torch

from ullage_kernels.gpu.kernels import GpuKernels
from ullage_kernels.interface import Bounds
from ullage_kernels.operands import (
    Attention,
    Batch,
    Experts,
    LatentAttention,
    Norm,
    PagedCache,
    Recurrence,
    Router,
)
from ullage_kernels.reference.kernels import ReferenceKernels

TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
GUARD = 77

ATTENTION_CASES = {
    "one_head_each": {"heads": (2, 2, 16), "block_size": 16},
    "groups_of_7": {"heads": (14, 2, 64), "block_size": 32, "head_norms": True},
    "heads_of_80": {"heads": (3, 1, 80), "block_size": 16, "rotary_size": 20, "window": 70},
    "heads_of_96": {"heads": (2, 1, 96), "block_size": 64, "causal": False, "rotary_size": 0},
    "heads_of_128": {"heads": (4, 1, 128), "block_size": 128, "window": 1},
    "heads_of_256": {"heads": (2, 1, 256), "block_size": 16, "causal": False, "window": 150},
    "a_group_wider_than_a_tile": {"heads": (71, 1, 16), "block_size": 16, "longest": 4},
    "soft_cap": {"heads": (2, 1, 32), "block_size": 16, "soft_cap": 2.0, "longest": 20},
    "never_split": {"heads": (4, 2, 32), "block_size": 16, "max_context": 256},
    "three_positions": {"heads": (2, 1, 64), "block_size": 16, "rotary_size": 24, "axes": True, "longest": 9},
    "keys_as_values_in_heads_of_512": {
        "heads": (4, 2, 512),
        "block_size": 32,
        "projections": "qk",
        "head_norms": True,
        "rotary_size": 128,
        "longest": 9,
        "max_context": 288,
    },
    "another_layers_cache": {"heads": (2, 1, 32), "block_size": 16, "projections": "q", "longest": 9},
    "split_sinks": {"heads": (4, 2, 16), "block_size": 16, "sinks": True, "scaled": True, "longest": 9},
    "unsplit_sinks": {"heads": (4, 2, 16), "block_size": 16, "sinks": True, "max_context": 256, "window": 9},
}


def bounds_for(dtype, **changes):
    bounds = Bounds(
        max_tokens=512,
        max_sequences=512,
        max_context=640,
        block_size=16,
        sampler_rows=0,
        vocab_size=259,
        max_top_count=5,
        weight_dtype=dtype,
        kv_dtype=dtype,
    )
    return replace(bounds, **changes)


def meta(name, shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def attention_of(head_count, kv_head_count, head_size, **options):
    heads = {"head_count": head_count, "kv_head_count": kv_head_count, "head_size": head_size}
    return Attention(**heads, **{"scale": head_size**-0.5, **options})


def meta_experts(kernels, format, hidden_size, count, units, *, activation="silu", bias=False, **routing):
    """The router and the experts of one layer. Those with relu2 have no gate."""
    gated = activation != "relu2"
    matrix = kernels.matrix(meta, "", (count, hidden_size), kernels.bounds.weight_dtype, bias=bias)
    router = Router(matrix=matrix, renormalize=True, **{"scoring": "softmax", **routing})
    gate_up = kernels.matrix(
        meta, "", (count, (1 + gated) * units, hidden_size), format, gated=gated, bias=bias
    )
    down = kernels.matrix(meta, "", (count, hidden_size, units), format, bias=bias)
    return router, Experts(count=count, top_k=router.top_k, gate_up=gate_up, down=down, activation=activation)


def meta_latent_attention(kernels, format, head_count, latent_size, rotary_size, key_size, value_size):
    return LatentAttention(
        head_count=head_count,
        latent_size=latent_size,
        rotary_size=rotary_size,
        scale=0.1,
        rotary=meta("", (kernels.bounds.max_context, rotary_size), torch.float32),
        latent_norm=Norm(meta("", latent_size, torch.float32), None, 1e-6),
        key_up=kernels.matrix(meta, "", (head_count, latent_size, key_size), format),
        value_up=kernels.matrix(meta, "", (head_count, value_size, latent_size), format),
    )


def meta_recurrence(rule, head_count, key_head_count, key_size, value_size):
    taps = meta("", (4, 2 * key_head_count * key_size + head_count * value_size), torch.float32)
    by_head = meta("", head_count, torch.float32)
    return Recurrence(
        rule=rule,
        head_count=head_count,
        key_head_count=key_head_count,
        key_size=key_size,
        value_size=value_size,
        taps=taps,
        bias=taps[0] if rule == "mamba2" else None,
        log_decay=by_head,
        step_bias=by_head,
        skip=by_head if rule == "mamba2" else None,
    )


def grouped_sigmoid(count):
    bias = meta("", count, torch.float32)
    return {
        "scoring": "sigmoid",
        "selection_bias": bias,
        "scale": 2.5,
        "group_count": 8,
        "top_group_count": 4,
    }


def meta_operands(bounds, *, heads=(4, 2, 16), units=128, format=None, expert_count=16, top_k=3):
    """For the self-check: a layer with a soft cap, an MLP and experts."""
    kernels, hidden_size = ReferenceKernels(bounds, meta), heads[0] * heads[2]
    format = format or bounds.weight_dtype
    return [
        kernels.matrix(meta, "", (3 * hidden_size, hidden_size), format, bias=True),
        attention_of(*heads, rotary=meta("", (bounds.max_context, heads[2]), torch.float32), soft_cap=50.0),
        kernels.matrix(meta, "", (2 * units, hidden_size), format, gated=True),
        kernels.matrix(meta, "", (hidden_size, units), format),
        *meta_experts(
            kernels, format, hidden_size, expert_count, units, top_k=top_k, **grouped_sigmoid(expert_count)
        ),
    ]


def meta_variations(
    bounds, *, heads=(2, 1, 16), latent=(2, 32, 16, 16, 16), state=(2, 1, 16, 16), format=None
):
    """For the self-check, by name: operands with all that `meta_operands` leaves out."""
    kernels, (head_count, _, size) = ReferenceKernels(bounds, meta), heads
    format = format or bounds.weight_dtype
    rotary = meta("", (bounds.max_context, size), torch.float32)
    scales = meta("", 4, torch.float32)
    router, clamped = meta_experts(
        kernels, format, 64, 4, 32, top_k=2, activation="clamped_swiglu", bias=True, expert_scales=scales
    )
    return {
        "tables": attention_of(
            *heads,
            rotary=rotary,
            rotary_axes=meta("", size // 2, torch.int32),
            query_scales=meta("", bounds.max_context, torch.float32),
            sinks=meta("", head_count, torch.float32),
        ),
        "keys_as_values": attention_of(
            *heads,
            rotary=rotary,
            projections="qk",
            value_norm=Norm(meta("", size, torch.float32), None, 1e-6),
        ),
        "shared_cache": attention_of(*heads, rotary=rotary, projections="q"),
        "router": router,
        "clamped": clamped,
        "ungated": meta_experts(kernels, format, 32, 4, 48, top_k=2, activation="relu2")[1],
        "latent": meta_latent_attention(kernels, format, *latent),
        "delta": meta_recurrence("delta", *state),
        "mamba2": meta_recurrence("mamba2", *state),
    }


class Side:
    """One kernel set, whose every buffer starts as garbage and lies between guards."""

    def __init__(self, kernel_type, bounds, device):
        self.device, self._guards = device, []
        self.kernels = kernel_type(bounds, self.reserve)

    def reserve(self, name, shape, dtype):
        memory = torch.full((math.prod(shape) + 512,), GUARD, dtype=dtype, device=self.device)
        self._guards += [memory[:256], memory[-256:]]
        return memory[256:-256].view(shape).fill_(torch.nan if dtype.is_floating_point else GUARD)

    def copy(self, tensor):
        return None if tensor is None else self.reserve("", tensor.shape, tensor.dtype).copy_(tensor)

    def activations(self, tensor):
        return self.copy(tensor.to(self.kernels.activation_dtype))

    def strided(self, tensor):
        """A copy whose leading axes are swapped in memory, with a gap after each row."""
        memory = self.reserve("", (*tensor.shape[-2::-1], tensor.shape[-1] + 48), tensor.dtype).fill_(GUARD)
        self._guards.append(memory[..., -48:])
        return memory[..., :-48].transpose(0, -2).copy_(tensor)

    def blank(self, *shape):
        return self.reserve("", shape, self.kernels.activation_dtype)

    def norm(self, weight, bias=None):
        return None if weight is None else Norm(self.copy(weight), self.copy(bias), 1e-3)

    def attention(self, *heads, **options):
        attention = attention_of(*heads, **options)
        self.kernels.reserve_scratch(attention)
        return attention

    def guards_hold(self):
        return all(bool((guard == GUARD).all()) for guard in self._guards)


def compare(work, bounds, device, tolerance, seed=0):
    """`work(side, draw, choices)` yields tensors. Both sets are given the same random numbers."""
    outputs = []
    for side in (Side(GpuKernels, bounds, device), Side(ReferenceKernels, bounds, "cpu")):
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape, generator=generator):
            return torch.randn(shape, generator=generator).to(bounds.weight_dtype).float()

        outputs.append([x.to("cpu", torch.float64, copy=True) for x in work(side, draw, random.Random(seed))])
        assert side.guards_hold(), "a kernel wrote outside its buffers"
    assert outputs[0]
    torch.testing.assert_close(*outputs, rtol=tolerance, atol=tolerance, equal_nan=True)


def compare_norms(device, dtype, seed):
    def work(side, draw, choices):
        for width in (choices.randint(1, 100), 576, choices.randint(2049, 6000)):
            for biased in (False, True):
                norm = side.norm(1 + draw(width) / 4, draw(width) if biased else None)
                count = choices.randint(1, 7)
                x, update, out = (
                    side.activations(draw(count, width) + 1),
                    draw(count, width),
                    side.blank(count, width),
                )
                update = side.activations(update)
                side.kernels.norm(x, norm, out)
                side.kernels.add_norm(x, update, norm, update)
                yield from (out, x, update)

    compare(work, bounds_for(dtype), device, TOLERANCES[dtype], seed)


def compare_split_norms(device, dtype):
    def work(side, draw, choices):
        for count, width in ((1, 5), (7, 576), (3, 2100)):
            whole, sums = side.activations(draw(count, width + 48)), side.reserve("", (count,), torch.float32)
            side.kernels.sum_squares(whole[:, 16:-32], sums)
            side.kernels.norm_by_sums(whole[:, 16:-32], sums * 3, 2 * width, side.norm(1 + draw(width) / 4))
            yield from (sums, whole)

    compare(work, bounds_for(dtype), device, TOLERANCES[dtype])


def compare_elementwise(device, dtype):
    def work(side, draw, choices):
        for count, width in ((1, 3), (70, 40), (3, 2100)):
            gates = 4 * draw(count, 1)
            gates[2:3] = torch.nan
            for gate, soft_cap in ((None, 0.0), (side.activations(gates), 1.5)):
                total, x = side.activations(draw(count, width)), side.activations(draw(count, width))
                side.kernels.add(total, x, gate)
                x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
                side.kernels.rescale(x, 3.0, soft_cap)
                yield from (total, x)

    compare(work, bounds_for(dtype), device, TOLERANCES[dtype])


def compare_multiplication(device, dtype):
    def work(side, draw, choices):
        for count, width, activation in ((1, 3, "relu2"), (70, 40, "sigmoid"), (3, 2100, "silu")):
            x, whole = side.activations(draw(count, width)), side.activations(draw(count, width + 48))
            whole[0, 17] = torch.nan
            side.kernels.multiply(x, whole[:, 16:-32], activation)
            side.kernels.multiply(x, side.copy(draw(width)).expand(count, -1))
            yield x

    compare(work, bounds_for(dtype), device, TOLERANCES[dtype])


def compare_clamped_swiglu(device, dtype):
    """Both sides of each clamp, and every kind of number that a clamp could hide."""

    def work(side, draw, choices):
        matrix = side.kernels.matrix(side.reserve, "", (80, 16), dtype, bias=True, gated=True)
        side.kernels.store(matrix, 0, draw(80, 16) / 8)
        matrix.bias.copy_(8 * draw(80))
        matrix.bias[:3] = matrix.bias[43:46] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        out = side.blank(3, 40)
        side.kernels.activated_linear(side.activations(draw(3, 16)), matrix, "clamped_swiglu", out)
        assert out[:, :6].isnan().all() and out[:, 6:].isfinite().all()
        yield out

    compare(work, bounds_for(dtype), device, TOLERANCES[dtype])


def check_soft_cap_precision(device):
    """A cap of 50 leaves most scores near 0, where an absolute tolerance would hide any error."""
    side, sizes = Side(GpuKernels, bounds_for(torch.float32), device), torch.logspace(-20, 20, 4000)
    x = torch.stack([sizes, -sizes])
    side.kernels.rescale(capped := side.activations(x), 1.0, 50.0)
    torch.testing.assert_close(capped.cpu().double(), 50 * (x.double() / 50).tanh(), rtol=2e-6, atol=0)


def compare_matrices(device, dtype, seed):
    def work(side, draw, choices):
        for activation, count in (("silu", 1), ("gelu", 17), ("gelu_tanh", 130), ("relu", 3), ("relu2", 2)):
            for gated, bias in ((True, count > 3), (False, count <= 17)):
                rows, columns = 2 * choices.randint(1, 70), choices.randint(1, 300)
                matrix = side.kernels.matrix(side.reserve, "", (rows, columns), dtype, bias=bias, gated=gated)
                weights = (draw(columns, rows) / 16).T
                side.kernels.store(matrix, 1, weights[1:])
                side.kernels.store(matrix, 0, weights[:1])
                if bias:
                    matrix.bias.copy_(draw(rows))
                x = side.activations(draw(count, columns))
                product, activated = side.blank(count, rows), side.blank(count, rows // (1 + gated))
                side.kernels.linear(x, matrix, product)
                side.kernels.activated_linear(x, matrix, activation, activated)
                ids = torch.tensor([8, 9, 8 + rows, 9 + rows, *choices.choices(range(160), k=count)])
                embedded = side.blank(len(ids), columns)
                side.kernels.embed(matrix, side.copy(ids.int()), 9, 2.5, embedded)
                yield from (product, activated, embedded)

    compare(work, bounds_for(dtype), device, TOLERANCES[dtype], seed)


def batch_of(side, chunks, axes=False):
    """Chunks are (slot, first position, length). A token is rotated by another position than its own."""
    positions = [first + step for _, first, length in chunks for step in range(length)]
    columns = (
        [slot for slot, _, length in chunks for _ in range(length)],
        positions,
        [[position ^ 5, position // 3, position % 7] if axes else position ^ 5 for position in positions],
        [0, *accumulate(length for _, _, length in chunks)],
    )
    tensors = (side.copy(torch.tensor(column, dtype=torch.int32)) for column in columns)
    return Batch(*tensors, max(length for _, _, length in chunks))


def paged_cache(side, blocks, slot_count):
    """Each slot has an equal run of the blocks."""
    table = torch.arange(blocks.shape[1], dtype=torch.int32).view(slot_count, -1)
    return PagedCache(side.copy(blocks.to(side.kernels.bounds.kv_dtype)), side.copy(table))


def compare_attention(
    device,
    dtype,
    seed,
    *,
    heads,
    block_size,
    kv_dtype=None,
    rotary_size=None,
    head_norms=False,
    axes=False,
    sinks=False,
    scaled=False,
    longest=70,
    max_context=640,
    **options,
):
    """A ragged batch, then decodes padded as for a graph, over a pool that is NaN where not in use."""
    head_count, kv_head_count, size = heads
    bounds = bounds_for(dtype, block_size=block_size, max_context=max_context, kv_dtype=kv_dtype or dtype)
    rotary_size = size if rotary_size is None else rotary_size

    def work(side, draw, choices):
        angles = 3 * draw(max_context, rotary_size // 2)
        rotary = side.copy(torch.cat([angles.cos(), angles.sin()], 1)) if rotary_size else None
        parts = {
            f"{name}_norm": side.norm(1 + draw(size) / 4) for name in ("query", "key", "value") if head_norms
        }
        if axes:
            parts["rotary_axes"] = side.copy(
                torch.tensor(choices.choices(range(3), k=rotary_size // 2)).int()
            )
        if sinks:
            parts["sinks"] = side.copy(6 + 3 * draw(head_count))
        if scaled:
            parts["query_scales"] = side.copy(1 + draw(max_context) / 4)
        # Sharp scores keep the outputs of long contexts well above the tolerance.
        attention = side.attention(*heads, scale=3 * size**-0.5, rotary=rotary, **parts, **options)
        block_count = 5 * max_context // block_size
        table = torch.tensor(choices.sample(range(block_count), block_count), dtype=torch.int32).view(5, -1)
        known = [
            choices.randint(max_context // 2, max_context - 2),
            0,
            choices.randint(1, 150),
            block_size - 1,
        ]
        pages = torch.full((2, block_count, kv_head_count, block_size, size), torch.nan)
        lengths, planes = [1, longest, choices.randint(2, longest), 2], len(attention.projections) - 1
        # A layer that writes nothing finds its own tokens in the cache, the padding's too.
        written = known if planes else [*(sum(pair) + 1 for pair in zip(known, lengths, strict=True)), 1]
        for slot, count in enumerate(written):
            places = torch.arange(count)
            entries = draw(count, 2, kv_head_count, size)
            pages[:, table[slot, places // block_size], :, places % block_size] = entries
        cache = PagedCache(side.strided(pages.flatten(2).to(bounds.kv_dtype)), side.copy(table))

        ragged = choices.sample(list(zip(range(4), known, lengths, strict=True)), 4)
        decodes = [(slot, first + length, 1) for slot, first, length in ragged] + [(4, 0, 1)] * 2
        for chunks in (ragged, decodes):
            batch = batch_of(side, chunks, axes)
            qkv = draw(len(batch.slots), (head_count + planes * kv_head_count) * size)
            qkv[-1] = qkv[-2]  # padding rows race for one cache entry
            qkv, out = side.activations(qkv), side.blank(len(qkv), head_count * size)
            side.kernels.rotate_and_cache(qkv, attention, batch, cache)
            side.kernels.attend(qkv, attention, batch, cache, out)
            assert out.isfinite().all()
            yield from (qkv[:, : head_count * size], cache.blocks, out)

    compare(work, bounds, device, max(TOLERANCES[dtype], TOLERANCES[bounds.kv_dtype]), seed)


def compare_many_chunks(device, dtype, count):
    bounds = bounds_for(dtype, max_context=32)

    def work(side, draw, choices):
        chunks = [(slot, 0, 20 if slot in (3, count - 2) else 1) for slot in range(count)]
        attention, batch = side.attention(1, 1, 16), batch_of(side, chunks)
        cache = paged_cache(side, torch.full((2, 2 * count, 256), torch.nan), count)
        qkv, out = side.activations(draw(len(batch.slots), 48)), side.blank(len(batch.slots), 16)
        side.kernels.rotate_and_cache(qkv, attention, batch, cache)
        side.kernels.attend(qkv, attention, batch, cache, out)
        yield out

    compare(work, bounds, device, TOLERANCES[dtype])


def compare_far_blocks(device, dtype):
    """Keys past element 2**31 of the pool and values past 2**32. Only the last blocks are ever touched."""
    bounds = bounds_for(dtype, max_context=512)

    def work(side, draw, choices):
        block_count = 2**31 // (2 * 1024) + 32 if isinstance(side.kernels, GpuKernels) else 32
        blocks = untouched(block_count * 4096, dtype, side.device).view(2, block_count, 2048)
        blocks[:, -32:] = torch.nan
        table = torch.arange(block_count - 32, block_count, dtype=torch.int32)[None]
        attention, cache = side.attention(4, 2, 64), PagedCache(blocks, side.copy(table))
        for chunk in ((0, 0, 40), (0, 40, 1)):
            batch = batch_of(side, [chunk])
            qkv, out = side.activations(draw(chunk[2], 512)), side.blank(chunk[2], 256)
            side.kernels.rotate_and_cache(qkv, attention, batch, cache)
            side.kernels.attend(qkv, attention, batch, cache, out)
            yield from (out, blocks[:, -32:])

    compare(work, bounds, device, TOLERANCES[dtype])


def untouched(size, dtype, device):
    if device != "cpu":
        return torch.empty(size, dtype=dtype, device=device)
    with tempfile.NamedTemporaryFile() as sparse:
        return torch.from_file(sparse.name, shared=True, size=size, dtype=dtype)


def compare_poisoned_values(device, dtype):
    """A NaN that a sequence really holds must reach its output, for the sampler to catch, and no other's."""
    bounds = bounds_for(dtype)

    def work(side, draw, choices):
        pages = draw(2, 80, 2, 256)
        pages[0, 12, 0, 3] = pages[1, 1, 1, 3] = torch.nan
        batch, cache = batch_of(side, [(0, 300, 1), (1, 300, 1)]), paged_cache(side, pages.flatten(2), 2)
        out = side.blank(2, 64)
        side.kernels.attend(side.activations(draw(2, 128)), side.attention(4, 2, 16), batch, cache, out)
        assert out.isnan().any(dim=1).tolist() == [True, False]
        yield out

    compare(work, bounds, device, TOLERANCES[dtype])
