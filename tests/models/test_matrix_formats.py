"""Whatever share of a quantised matrix a rank takes, it holds the checkpoint's own values."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.test_formats import FORMATS
from tests.support.bare_decoder import zeros
from ullage.messages.errors import LoadError
from ullage.models import matrix_formats
from ullage.models.checkpoints.weight_slices import LinearSlice, MatrixWriter
from ullage_kernels import row_major
from ullage_kernels.formats import Factor, QuantizedFormat
from ullage_kernels.quantized_rows import random_rows
from ullage_kernels.reference.kernels import ReferenceKernels

BLOCKS = QuantizedFormat(codes="e4m3", scales=(Factor(torch.float32, 128, 128),))
SHAPE = (768, 384)


@pytest.fixture
def held_format(monkeypatch):
    """Here a module's scheme is its format."""
    monkeypatch.setattr(matrix_formats, "packing_of", lambda format: SimpleNamespace(format=lambda _: format))

    def choose(stored, *parts):
        checkpoint = SimpleNamespace(
            scheme_of=lambda names, role: stored.get(names[0].removesuffix(".weight"))
        )
        return matrix_formats.MatrixFormats(torch.float16, None, checkpoint).of_parts([parts], [""])

    return choose


def stored_rows(format, seed=0):
    rows = random_rows(format, SHAPE, 0.1, torch.Generator().manual_seed(seed))
    if (block_rows := format.scales[0].rows) == 1:
        return rows
    blocks = 1 + torch.arange(SHAPE[0])[:, None] // block_rows
    return replace(rows, factors=(rows.factors[0] * blocks,))


def matrix_of(format, *shape):
    kernels = ReferenceKernels(None, zeros)
    matrix = kernels.matrix(zeros, "", shape, format)
    return matrix, MatrixWriter(kernels, matrix)


@pytest.mark.parametrize("format", [*FORMATS.values(), BLOCKS], ids=[*FORMATS, "large blocks"])
def test_any_runs_of_rows_and_any_ranks_columns_keep_their_values(held_format, format):
    rows, draw = stored_rows(format), random.Random(0)
    for _ in range(40):
        unit, width = draw.choice([8, 16, 64, 128]), SHAPE[1] // draw.choice([1, 2, 3, 4, 8])
        columns = range(first := width * draw.randrange(SHAPE[1] // width), first + width)
        starts = [unit * draw.randrange(3) + draw.choice([0, 0, 0, 1]) for _ in range(draw.randint(1, 3))]
        runs = [range(start, start + unit * draw.randint(1, 3), draw.choice([1, 2])) for start in starts]
        held = held_format({"w": format}, *(LinearSlice("w", SHAPE, run, columns) for run in runs))
        matrix, writer = matrix_of(held, sum(map(len, runs)), width)

        first_row = 0
        for run in runs:
            writer.write("w", first_row, rows[run.start : run.stop : run.step].narrowed(columns, held))
            first_row += len(run)

        wanted = rows.dequantized()[[row for run in runs for row in run]][:, first : first + width]
        assert row_major.read_rows(matrix, torch.arange(matrix.rows)).dequantized().equal(wanted), (
            runs,
            columns,
        )


@pytest.mark.parametrize(
    ("rows", "columns", "factor"),
    [
        (range(256, 512), range(384), Factor(torch.float32, 128, 128)),
        (range(192, 384), range(192, 384), Factor(torch.float32, 64, 64)),
        (range(0, 256, 2), range(384), Factor(torch.float32, 128, 64)),
        (range(120, 136), range(384), Factor(torch.float32, 128, 1)),
    ],
)
def test_a_block_is_cut_no_finer_than_the_share_needs(held_format, rows, columns, factor):
    assert held_format({"w": BLOCKS}, LinearSlice("w", SHAPE, rows, columns)).scales == (factor,)


@pytest.mark.parametrize(("row_count", "rank_count"), [(2688, 2), (1856, 4), (1856, 8), (1024, 4)])
def test_every_rank_holds_its_share_in_the_same_format(held_format, row_count, rank_count):
    share = row_count // rank_count
    runs = [range(first, first + share) for first in range(0, row_count, share)]

    formats = {
        held_format({"w": BLOCKS}, LinearSlice("w", (row_count, 128), run, range(128))) for run in runs
    }

    assert len(formats) == 1


def test_what_no_one_format_can_hold_is_held_in_floats(held_format):
    gate, up = (LinearSlice(name, SHAPE, range(768), range(384)) for name in ("gate", "up"))

    assert held_format({"gate": BLOCKS, "up": BLOCKS}, gate, up) == BLOCKS
    assert held_format({"gate": BLOCKS, "up": FORMATS["minimums"]}, gate, up) == torch.float16
    assert held_format({"gate": BLOCKS}, gate, up) == torch.float16
    assert held_format({"gate": BLOCKS}, replace(gate, columns=range(24))) == torch.float16


def test_parts_of_one_matrix_with_different_activation_orders_are_refused():
    rows = stored_rows(FORMATS["indexed"])
    _, writer = matrix_of(rows.format, 2 * SHAPE[0], SHAPE[1])
    writer.write("gate", 0, rows)

    with pytest.raises(LoadError, match="'up' has another activation order"):
        writer.write("up", SHAPE[0], replace(rows, groups=rows.groups.flip(0)))
