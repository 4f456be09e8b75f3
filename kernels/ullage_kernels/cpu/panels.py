"""The layout of a matrix: packing rows into it, and reading them back as embeddings.

A panel holds PANEL rows of the matrix, one to a lane, so a product reads memory straight through:

    floats   values [panels, columns, PANEL]
    int8     values [panels, groups * 16, PANEL, 2 neighbouring columns], scales [panels, groups, PANEL]

In a gated matrix, a panel's first half is gates and its second half the rows that they multiply.
In bfloat16 the two halves are interleaved (see `load_panels`). Padding is zero.
"""

from typing import NamedTuple

from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, Halves, Ints, Longs, Stored
from ullage_kernels.cpu.language.specializing import by_format
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.transfers import read_float

GROUP_SIZE = 32

HALF = PANEL // 2
_ROWS_PER_TASK = 64


class PackJob(NamedTuple):
    """Rows `[count, columns]` and their panels, both seen as integers of the element's size."""

    source: Stored
    panels: Stored
    first_row: int
    row_count: int
    columns: int
    gate_count: int  # 0 unless the matrix is gated
    interleaved: bool
    pool: Longs


class EmbedJob(NamedTuple):
    ids: Ints
    out: Floats
    token_count: int
    values: Stored
    scales: Halves
    rows: int
    columns: int
    gate_count: int
    interleaved: bool
    first_id: int
    scale: float


def pack(job: PackJob) -> None:
    in_parallel(_pack_rows, job, -(-job.row_count // _ROWS_PER_TASK), job.pool)


@routine
def _pack_rows(job: PackJob, task: int, thread: int) -> None:
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, job.row_count)):
        panel, lane = _place(job.first_row + row, job.gate_count, job.interleaved)
        source, target = job.source + row * job.columns, job.panels + (panel * job.columns * PANEL + lane)
        for column in range(job.columns):
            target[column * PANEL] = source[column]


def embed(job: EmbedJob) -> None:
    for token in range(job.token_count):
        row, out = job.ids[token] - job.first_id, job.out + token * job.columns
        if 0 <= row < job.rows:
            panel, lane = _place(row, job.gate_count, job.interleaved)
            by_format(job.values, _unpack_floats, _unpack_int8)(job, panel, lane, out)
        else:
            for column in range(job.columns):
                out[column] = 0.0


@routine
def _unpack_floats(job: EmbedJob, panel: int, lane: int, out: Floats) -> None:
    values = job.values + (panel * job.columns * PANEL + lane)
    for column in range(job.columns):
        out[column] = read_float(values + column * PANEL) * job.scale


@routine
def _unpack_int8(job: EmbedJob, panel: int, lane: int, out: Floats) -> None:
    groups = -(-job.columns // GROUP_SIZE)
    values = job.values + (panel * groups * GROUP_SIZE * PANEL + 2 * lane)
    scales = job.scales + (panel * groups * PANEL + lane)
    for column in range(job.columns):
        value = values[column // 2 * 2 * PANEL + column % 2]
        out[column] = value * read_float(scales + column // GROUP_SIZE * PANEL) * job.scale


@routine
def _place(row: int, gate_count: int, interleaved: bool) -> tuple[int, int]:
    """The panel and the lane of a row."""
    if gate_count:
        panel, lane = row % gate_count // HALF, row % gate_count % HALF + row // gate_count * HALF
    else:
        panel, lane = row // PANEL, row % PANEL
    return panel, lane % HALF * 2 + lane // HALF if interleaved else lane
