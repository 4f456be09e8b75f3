"""Seeded comparisons of latent attention with the reference, for the interpreter and a real device."""

import torch

from tests.support.triton_cases import TOLERANCES, batch_of, bounds_for, compare, untouched
from tests.support.triton_format_cases import FORMATS, matrix_of
from ullage_kernels.gpu.kernels import GpuKernels
from ullage_kernels.operands import LatentAttention, PagedCache

# A shape is the heads, then the sizes of the latent, a key's rotated and unrotated parts, and a value.
LATENT_CASES = {
    "odd_sizes": {"shape": (3, 48, 48, 16, 80), "longest": 66},
    "int8": {"shape": (2, 32, 16, 48, 16), "format": FORMATS["q8_0"], "max_context": 256},
    "int4": {"shape": (2, 48, 16, 16, 16), "format": FORMATS["q4_0"], "max_context": 256},
    "fp8": {"shape": (2, 80, 16, 48, 32), "format": FORMATS["fp8_e8m0_blocks"], "max_context": 256},
    "widest": {"shape": (2, 512, 64, 128, 128), "longest": 17, "max_context": 288},
}


def latent_attention_of(side, draw, shape, format=None):
    head_count, latent_size, rotary_size, key_size, value_size = shape
    kernels, format = side.kernels, format or side.kernels.bounds.weight_dtype
    stacks = [
        matrix_of(side, draw, (head_count, *size), format, deviation=latent_size**-0.5)
        for size in ((latent_size, key_size), (value_size, latent_size))
    ]
    angles = 3 * draw(kernels.bounds.max_context, rotary_size // 2)
    attention = LatentAttention(
        head_count=head_count,
        latent_size=latent_size,
        rotary_size=rotary_size,
        scale=2 * (key_size + rotary_size) ** -0.5,
        rotary=side.copy(torch.cat([angles.cos(), angles.sin()], 1)),
        latent_norm=side.norm(1 + draw(latent_size) / 4),
        key_up=stacks[0],
        value_up=stacks[1],
    )
    kernels.reserve_scratch(attention)
    return attention


def attended(side, draw, attention, chunks, cache):
    batch, head_count = batch_of(side, chunks), attention.head_count
    count = len(batch.slots)
    queries = side.activations(draw(count, head_count * (attention.key_up.columns + attention.rotary_size)))
    latents = draw(count, attention.latent_size + attention.rotary_size)
    latents[-1] = latents[-2:][0]  # padding rows race for one cache entry
    out = side.blank(count, head_count * attention.value_up.rows)
    side.kernels.attend_latent(queries, side.activations(latents), attention, batch, cache, out)
    assert out.isfinite().all()
    return out


def compare_latent_attention(device, dtype, *, shape, format=None, longest=9, max_context=640):
    """A ragged batch, then decodes padded as for a graph, over a pool that is NaN where not in use."""
    known, width = max_context - 5, shape[1] + shape[2]
    ragged = [(1, 0, longest), (0, known, 3), (2, 15, 1)]
    decodes = [(0, known + 3, 1), (2, 16, 1), (3, 0, 1), (3, 0, 1)]

    def work(side, draw, choices):
        attention, block_count = latent_attention_of(side, draw, shape, format), max_context // 4
        table = torch.tensor(choices.sample(range(block_count), block_count), dtype=torch.int32).view(4, -1)
        pages = torch.full((block_count, 16, width), torch.nan)
        for slot, places in ((0, torch.arange(known)), (2, torch.arange(15))):
            pages[table[slot, places // 16], places % 16] = draw(len(places), width)
        cache = PagedCache(side.strided(pages.view(1, block_count, -1).to(dtype)), side.copy(table))
        for chunks in (ragged, decodes):
            yield from (attended(side, draw, attention, chunks, cache), cache.blocks)

    bounds = bounds_for(dtype, max_context=max_context, max_tokens=longest + 4)
    compare(work, bounds, device, TOLERANCES[dtype])


def compare_far_latents(device, dtype):
    """A block that starts past element 2**31 of the pool. The blocks before it are never touched."""

    def work(side, draw, choices):
        attention, size = latent_attention_of(side, draw, (2, 16, 16, 16, 16)), 16 * 32
        stride = 2**29 + 16 if isinstance(side.kernels, GpuKernels) else size
        blocks = untouched(4 * stride + size, dtype, side.device).as_strided((1, 5, size), (0, stride, 1))
        cache = PagedCache(blocks, side.copy(torch.tensor([[4]], dtype=torch.int32)))
        yield from (attended(side, draw, attention, [(0, 0, 16)], cache), blocks[0, 4])

    compare(work, bounds_for(dtype, max_context=16), device, TOLERANCES[dtype])
