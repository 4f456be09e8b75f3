"""Where equal shares of a feed-forward would cut its groups too finely, ranks hold padded ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.kernels.test_formats import FORMATS
from tests.models.test_quantized_parity import (
    IDS,
    WRITTEN,
    assert_matches,
    compressed,
    held_formats,
)
from tests.models.test_sharding import ThreadRank
from tests.support.bare_decoder import load_decoder, oracle_logits
from tests.support.quantized_checkpoints import save_floats, unpacked_model
from ullage.config.settings import Settings
from ullage.models.checkpoints.opening import open_checkpoint
from ullage.models.mixed_formats import mixed_format_warnings
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.formats import QuantizedFormat
from ullage_kernels.quantized_rows import random_rows
from ullage_kernels.reference.kernels import ReferenceKernels

QUICK = [("gpt-oss", ReferenceKernels), ("w4a16-zeros", ReferenceKernels)]
SLOW = [
    *(
        (name, ReferenceKernels)
        for name in ("w4a16", "nvfp4", "fp8-short-blocks", "transformers-fp8-stacked")
    ),
    ("transformers-fp8-transposed", ReferenceKernels),
    ("gpt-oss", CpuKernels),
]


@pytest.mark.parametrize(
    ("name", "kernels"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_four_ranks_keep_the_formats_and_the_logits(tmp_path, name, kernels):
    """96 units give shares of 24. In groups of 32, the last rank's is then all padding."""
    case, writer, _ = WRITTEN[name]
    save_floats(tmp_path / "floats", case)
    writer(tmp_path / "floats", folder := tmp_path / "quantized")
    board, barrier, reserved = [None] * 4, threading.Barrier(4, timeout=60), [[] for _ in range(4)]

    def load(rank):
        def reserve(*buffer):
            reserved[rank].append(buffer)
            return torch.zeros(buffer[1], dtype=buffer[2])

        group = ThreadRank(rank, board, barrier)
        return load_decoder(folder, group=group, reserve=reserve, kernels_type=kernels)

    def quantized(decoder):
        return [isinstance(format, QuantizedFormat) for format in held_formats(decoder)]

    decoders = list(map(load, range(4)))

    assert quantized(decoders[0]) == quantized(load_decoder(folder))
    assert [held_formats(decoder) for decoder in decoders] == [held_formats(decoders[0])] * 4
    assert reserved == [reserved[0]] * 4
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_matches, decoders, [oracle_logits(unpacked_model(folder), IDS)] * 4))
    load_decoder(folder, {"load_format": "dummy"}, group=ThreadRank(3, board, barrier))


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.indexed_groups])
def test_added_columns_are_exactly_zero(name):
    format = FORMATS[name]
    rows = random_rows(format, (16, 96 if format.minimums else 88), 0.1, torch.Generator().manual_seed(0))
    expected = torch.nn.functional.pad(rows.dequantized(), (0, 288 - rows.codes.shape[1]))

    assert rows.widened(288).dequantized().equal(expected)


@pytest.mark.parametrize(
    ("left_out", "warning"),
    [
        ("lm_head", None),
        (r"re:.*\.1\.mlp.*up_proj", "a gate and its up projection differ at layers.1.mlp."),
        (r"re:.*experts\.2\.down_proj", "a layer's experts differ at model.layers."),
    ],
)
def test_formats_that_cannot_be_held_together_get_a_warning(tmp_path, left_out, warning):
    save_floats(tmp_path / "floats", "qwen3_moe")
    compressed("W4A16", (left_out, r"re:.*\.gate$"), group_size=32)(tmp_path / "floats", tmp_path / "mixed")

    found = mixed_format_warnings(open_checkpoint(Settings(model=str(tmp_path / "mixed"))))

    assert [warning in each for each in found] == ([True] if warning else [])
