"""Quantising at load, against the quantisers of the `gguf` package."""

import pytest
import torch
from gguf import GGMLQuantizationType, quants
from transformers import AutoModelForCausalLM

from benchmarks.quantization import accuracy, reference_logits, text_ids, ullage_logits
from tests.support.server import SMOLLM
from ullage_kernels.quantizing import FP8, INT4, INT4_VOCABULARY, INT8, INT8_VOCABULARY, quantize

WHOLE_CODES = {"int8": INT8, "int4": INT4, "int8 head": INT8_VOCABULARY, "int4 head": INT4_VOCABULARY}
whole_codes = pytest.mark.parametrize("format", WHOLE_CODES.values(), ids=WHOLE_CODES)
every_format = pytest.mark.parametrize("format", [*WHOLE_CODES.values(), FP8], ids=[*WHOLE_CODES, "fp8"])


def weights(rows, columns):
    return 0.05 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def as_gguf(rows, name):
    kind = GGMLQuantizationType[name]
    return torch.from_numpy(quants.dequantize(quants.quantize(rows.numpy(), kind), kind))


@pytest.mark.parametrize(
    ("format", "peer", "share"), [(INT8, "Q8_0", 0.8), (INT4, "Q4_0", 0.94), (INT4_VOCABULARY, "Q5_0", 0.24)]
)
def test_the_squared_error_is_a_share_of_ggufs(format, peer, share):
    rows = weights(64, 1024)
    ours, theirs = quantize(rows, format).dequantized(), as_gguf(rows, peer)
    assert (ours - rows).square().sum() < share * (theirs - rows).square().sum()


@every_format
@pytest.mark.parametrize("columns", [1, 33, 72])
def test_any_width_and_dtype_gives_the_tensors_of_the_format(format, columns):
    rows = weights(5, columns).bfloat16()
    found = quantize(rows, format)
    assert (found.codes.dtype, found.codes.shape) == (torch.uint8, rows.shape)
    assert int(found.codes.max()) < 2**format.bits
    assert [(each.dtype, each.shape) for each in found.factors] == [
        (factor.dtype, (5, format.group_count(factor, columns))) for factor in format.factors
    ]
    assert (found.dequantized() - rows).norm() < 0.12 * rows.norm()


@whole_codes
def test_a_row_does_not_depend_on_its_neighbours_and_is_not_written_to(format):
    rows = weights(20, 576)
    alone = torch.cat([quantize(row[None], format).dequantized() for row in rows])
    assert quantize(rows, format).dequantized().equal(alone)
    assert rows.equal(weights(20, 576))


@every_format
def test_zeros_stay_zeros(format):
    rows = weights(2, 96)
    rows[0], rows[1, :40] = 0, 0
    assert not quantize(rows, format).dequantized()[rows == 0].any()


@whole_codes
def test_a_huge_weight_is_kept_and_so_is_the_rest_of_its_row(format):
    rows = weights(8, 256)
    rows[:, 3] = 2.2 * 0.05 * 300  # 300 times the usual peak of a group
    found = quantize(rows, format).dequantized()
    torch.testing.assert_close(found[:, 3], rows[:, 3], rtol=1e-3, atol=0)
    assert (found - rows)[:, 32:].norm() < 0.25 * rows[:, 32:].norm()


@every_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e8, -1e38])
def test_an_extreme_weight_is_right_or_not_finite_and_harms_no_other_row(format, value):
    rows = weights(3, 96)
    clean = quantize(rows, format).dequantized()
    rows[1, 40] = value
    found = quantize(rows, format).dequantized()
    assert not found[1, 40].isfinite() or abs(found[1, 40] / value - 1) < 0.01
    assert found[::2].equal(clean[::2])


def gguf_logits(ids, name):
    """As llama.cpp computes: it rounds every product's input to Q8_0, and holds this model's head so too."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = as_gguf(module.weight.data, "Q8_0" if module is model.lm_head else name)
            module.register_forward_pre_hook(lambda _, inputs: as_gguf(inputs[0], "Q8_0"))
    with torch.no_grad():
        return model(ids.long(), use_cache=False).logits


@pytest.mark.slow
def test_a_real_model_on_the_cpu_kernels_diverges_less_than_with_ggufs_types():
    ids = text_ids(SMOLLM, 512)
    reference = reference_logits(SMOLLM, ids)
    for quantization, peer in (("int4", "Q4_0"), ("int8", "Q8_0")):
        ours = accuracy(reference, ullage_logits(SMOLLM, ids, quantization, thread_count=2))
        assert 0 < ours.mean < accuracy(reference, gguf_logits(ids, peer)).mean, quantization
