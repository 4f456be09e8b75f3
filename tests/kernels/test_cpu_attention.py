"""CPU attention against the reference set, and against itself in other chunks."""

import dataclasses
import math

import pytest
import torch

from tests.kernels.test_cpu_kernels import (
    BOUNDS,
    FORMATS,
    assert_same_bits,
    batch_of,
    both,
    build,
    chunkings,
    stored_stack,
)
from ullage_kernels.operands import Attention, LatentAttention, Norm, PagedCache


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def nan_cache(bounds, plane_count, width):
    """Four sequences' blocks, scattered over pages that each hold all planes and then a gap."""
    block_count = 4 * -(-bounds.max_context // bounds.block_size)
    pages = torch.full(
        (block_count, plane_count + 1, bounds.block_size * width), math.nan, dtype=bounds.kv_dtype
    )
    table = torch.randperm(block_count, dtype=torch.int32).view(4, -1)
    return PagedCache(pages.transpose(0, 1)[:plane_count], table)


class Pool:
    def __init__(self, kernels, attention):
        self.kernels, self.attention = kernels, attention
        kernels.reserve_scratch(attention)
        self.cache = nan_cache(kernels.bounds, 2, attention.kv_head_count * attention.head_size)

    def step(self, sequences, chunks):
        """Run chunks of (slot, begin, end), and return each one's output."""
        batch = batch_of(chunks, 1 if self.attention.rotary_axes is None else 3)
        qkv = torch.cat([sequences[slot][begin:end] for slot, begin, end in chunks])
        out = torch.empty(len(qkv), self.attention.head_count * self.attention.head_size)
        self.kernels.rotate_and_cache(qkv, self.attention, batch, self.cache)
        self.kernels.attend(qkv, self.attention, batch, self.cache, out)
        return out.split(batch.chunk_starts.diff().tolist())


def random_sequences(attention):
    width = (
        attention.head_count + (len(attention.projections) - 1) * attention.kv_head_count
    ) * attention.head_size
    return torch.randn(4, BOUNDS.max_context, width)


def rotary(size):
    angles = torch.arange(BOUNDS.max_context)[:, None] * 0.7 ** torch.arange(size // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def head_norm(size):
    return Norm(torch.linspace(0.5, 1.5, size), None, 1e-6)


def heads(head_count, kv_head_count, head_size, scale, **others):
    return Attention(
        head_count=head_count, kv_head_count=kv_head_count, head_size=head_size, scale=scale, **others
    )


LAYERS = {
    "llama": ({}, heads(9, 3, 64, 0.125, rotary=rotary(64))),
    "bfloat16": ({"kv_dtype": torch.bfloat16, "block_size": 32}, heads(2, 2, 16, 0.3, window=2)),
    "normed": (
        {"kv_dtype": torch.float32, "block_size": 128},
        heads(8, 2, 48, 0.2, rotary=rotary(22), query_norm=head_norm(48), key_norm=head_norm(48), window=270),
    ),
    "many-queries": ({"kv_dtype": torch.float32}, heads(53, 1, 16, 1.0, rotary=rotary(16), window=21)),
    "wide": ({"block_size": 64}, heads(1, 1, 256, 0.05, rotary=rotary(256))),
    "ungrouped": ({}, heads(7, 7, 80, 0.1)),
    "encoder": ({"kv_dtype": torch.float32}, heads(2, 2, 32, 0.2, causal=False)),
    "capped": ({}, heads(4, 2, 32, 0.5, soft_cap=3.0, window=300)),
    "sinks": ({}, heads(6, 2, 16, 0.25, sinks=torch.linspace(-3, 9, 6), window=128)),
    "float32-axes": (
        {"kv_dtype": torch.float32},
        heads(
            2,
            1,
            64,
            0.1,
            rotary=rotary(40),
            rotary_axes=torch.arange(20).int() % 3,
            query_scales=torch.linspace(0.5, 2, 700),
        ),
    ),
    "float32-keys-as-values": (
        {"kv_dtype": torch.float32},
        heads(
            2,
            2,
            512,
            0.04,
            projections="qk",
            rotary=rotary(128),
            key_norm=head_norm(512),
            value_norm=Norm(torch.linspace(2, 1, 512), None, 0.1),
        ),
    ),
}
STEPS = [
    [(2, 0, 300), (0, 0, 1), (1, 0, 255)],
    [(0, 1, 18), (1, 255, 256), (2, 300, 601)],
    [(1, 256, 257), (2, 601, 603), (0, 18, 19)],
    [(2, 603, 604)],
]


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_matches_the_reference(layer):
    changes, attention = LAYERS[layer]
    pools = [Pool(kernels, attention) for kernels in both(**changes)]
    sequences = random_sequences(attention)
    # A rotated key that differs in its last bit may round to another 16-bit value.
    exact = attention.rotary is None or changes.get("kv_dtype") == torch.float32
    for chunks in STEPS:
        actual, expected = (pool.step(sequences, chunks) for pool in pools)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 if exact else 5e-4)


@pytest.mark.parametrize("layer", [name for name, (_, attention) in LAYERS.items() if attention.causal])
def test_attention_has_the_same_bits_however_a_prompt_is_chunked(layer):
    changes, attention = LAYERS[layer]
    sequences = random_sequences(attention)
    (whole,) = Pool(build(**changes), attention).step(sequences, [(0, 0, 600)])
    for thread_count, steps in chunkings(600):
        pool = Pool(build(**changes, thread_count=thread_count), attention)
        assert_same_bits(torch.cat([pool.step(sequences, chunks)[-1] for chunks in steps]), whole)


def test_a_layer_of_queries_alone_reads_another_layers_cache_and_writes_nothing():
    writer = heads(4, 2, 32, 0.2, rotary=rotary(32), query_norm=head_norm(32))
    sequences, pool = random_sequences(writer), Pool(build(), writer)
    (expected,) = pool.step(sequences, [(0, 0, 300)])
    written = pool.cache.blocks.clone()
    pool.attention = dataclasses.replace(writer, projections="q")
    assert_same_bits(pool.step(sequences[..., : 4 * 32], [(0, 0, 300)])[0], expected)
    assert_same_bits(pool.cache.blocks, written)


@pytest.mark.parametrize("chunk", [(0, 300, 301), (0, 300, 340)], ids=["split", "whole"])
def test_a_sink_that_is_nan_spoils_its_own_head(chunk):
    attention = heads(2, 1, 16, 0.25, sinks=torch.tensor([math.nan, 0.0]))
    sequences, pool = random_sequences(attention), Pool(build(), attention)
    pool.step(sequences, [(0, 0, 300)])
    (out,) = pool.step(sequences, [chunk])
    assert out[:, :16].isnan().all()
    assert out[:, 16:].isfinite().all()


@pytest.mark.parametrize("column", [0, 9 * 64, 12 * 64], ids=["query", "key", "value"])
@pytest.mark.parametrize("soft_cap", [0.0, 50.0])
def test_nan_reaches_only_the_queries_that_see_it(column, soft_cap):
    attention = heads(9, 3, 64, 0.125, window=30, soft_cap=soft_cap)
    sequences = random_sequences(attention)
    (clean,) = Pool(build(), attention).step(sequences, [(0, 0, 300)])
    sequences[0, 241, column] = math.nan
    (spoilt,) = Pool(build(), attention).step(sequences, [(0, 0, 300)])
    end = 241 + (30 if column else 1)
    assert spoilt[241:end, 0].isnan().all()
    assert_same_bits(spoilt[:241], clean[:241])
    assert_same_bits(spoilt[end:], clean[end:])


def test_a_soft_cap_does_not_hide_an_infinite_key():
    attention = heads(1, 1, 16, 0.25, soft_cap=50.0)
    sequences = random_sequences(attention)
    sequences[0, 9, 16] = math.inf
    (out,) = Pool(build(), attention).step(sequences, [(0, 0, 40)])
    assert out[:9].isfinite().all()
    assert out[9:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_the_cache_rounds_every_value_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    ties = every + (every.roll(-1) - every) / 2
    nudged = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    values = torch.cat(
        [every, ties, *nudged, torch.tensor([65519.0, 65520.0, 1e30, -1e30]).repeat(128)]
    ).view(-1, 512)
    qkv = torch.cat([torch.zeros(len(values), 1024), values], dim=1)
    pool = Pool(build(kv_dtype=dtype), heads(2, 2, 256, 1.0, window=1))
    (out,) = pool.step([qkv], [(0, 0, len(qkv))])
    torch.testing.assert_close(out, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


class LatentPool:
    """The same seed gives every pool of a shape the same weights and sequences."""

    def __init__(self, kernels, shape, format):
        head_count, latent_size, rotary_size, plain_size, value_size = shape
        torch.manual_seed(0)
        self.kernels, self.query_width = kernels, head_count * (plain_size + rotary_size)
        self.attention = LatentAttention(
            head_count=head_count,
            latent_size=latent_size,
            rotary_size=rotary_size,
            scale=(plain_size + rotary_size) ** -0.5,
            rotary=rotary(rotary_size),
            latent_norm=head_norm(latent_size),
            key_up=stored_stack(
                kernels, torch.randn(head_count, latent_size, plain_size) / latent_size**0.5, format
            ),
            value_up=stored_stack(
                kernels, torch.randn(head_count, value_size, latent_size) / latent_size**0.5, format
            ),
        )
        kernels.reserve_scratch(self.attention)
        self.sequences = torch.randn(3, BOUNDS.max_context, self.query_width + latent_size + rotary_size)
        self.cache = nan_cache(kernels.bounds, 1, latent_size + rotary_size)

    def step(self, chunks):
        batch, attention = batch_of(chunks), self.attention
        rows = torch.cat([self.sequences[slot][begin:end] for slot, begin, end in chunks])
        queries, latents = (part.contiguous() for part in rows.tensor_split([self.query_width], dim=1))
        out = torch.empty(len(rows), attention.head_count * attention.value_up.rows)
        self.kernels.attend_latent(queries, latents, attention, batch, self.cache, out)
        return out.split(batch.chunk_starts.diff().tolist())


def latent_layer(name, changes, shape, format, *marks):
    return pytest.param(changes, shape, FORMATS[format], id=name, marks=marks)


each_latent_layer = pytest.mark.parametrize(
    ("changes", "shape", "format"),
    [
        latent_layer(
            "float32", {"kv_dtype": torch.float32, "block_size": 32}, (3, 48, 16, 32, 16), "float32"
        ),
        latent_layer("int8", {}, (2, 512, 64, 16, 48), "int8"),
        latent_layer(
            "bfloat16", {"kv_dtype": torch.bfloat16}, (5, 32, 32, 16, 16), "float16", pytest.mark.slow
        ),
        latent_layer(
            "many-queries", {"block_size": 128}, (64, 512, 64, 128, 128), "bfloat16", pytest.mark.slow
        ),
    ],
)


@each_latent_layer
def test_latent_attention_matches_the_reference(changes, shape, format):
    pools = [LatentPool(kernels, shape, format) for kernels in both(**changes)]
    # A normed or rotated element that differs in its last bit may round to another 16-bit value.
    tolerance = max(2e-5, torch.finfo(pools[0].kernels.bounds.kv_dtype).eps / 2)
    for chunks in STEPS:
        torch.testing.assert_close(*(pool.step(chunks) for pool in pools), rtol=0, atol=tolerance)


@each_latent_layer
def test_latent_attention_has_the_same_bits_however_a_prompt_is_chunked(changes, shape, format):
    (whole,) = LatentPool(build(**changes), shape, format).step([(0, 0, 300)])
    for thread_count, steps in chunkings(300):
        pool = LatentPool(build(**changes, thread_count=thread_count), shape, format)
        assert_same_bits(torch.cat([pool.step(chunks)[-1] for chunks in steps]), whole)


@pytest.mark.parametrize("column", [-1, -17], ids=["rotated", "latent"])
def test_a_latent_that_is_nan_reaches_only_the_queries_that_see_it(column):
    clean, spoilt = (LatentPool(build(), (3, 48, 16, 32, 16), FORMATS["int8"]) for _ in range(2))
    spoilt.sequences[0, 41, column] = math.nan
    (expected,), (actual,) = (pool.step([(0, 0, 60)]) for pool in (clean, spoilt))
    assert_same_bits(actual[:41], expected[:41])
    assert actual[41:].isnan().all()
