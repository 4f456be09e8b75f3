"""The layout of a matrix: packing rows into it, and reading floats back as embeddings.

A panel holds PANEL rows of the matrix, one to a lane, so a product reads memory straight through. A float
matrix is `[panels, columns, PANEL]`.

In a gated matrix, a panel's first half is gates and its second half the rows that they multiply.
In bfloat16 the two halves are interleaved (see `load_panels`). Padding is zero.
"""

from typing import NamedTuple

from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs, Stored
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.transfers import read_float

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


class Lookup(NamedTuple):
    """All of an embedding but its table."""

    ids: Ints
    out: Floats
    token_count: int
    rows: int
    columns: int
    gate_count: int
    first_id: int
    scale: float


class EmbedJob(NamedTuple):
    lookup: Lookup
    values: Stored
    interleaved: bool


def pack(job: PackJob) -> None:
    in_parallel(_pack_rows, job, -(-job.row_count // _ROWS_PER_TASK), job.pool)


@routine
def _pack_rows(job: PackJob, task: int, thread: int) -> None:
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, job.row_count)):
        panel, lane = place(job.first_row + row, job.gate_count, job.interleaved)
        source, target = job.source + row * job.columns, job.panels + (panel * job.columns * PANEL + lane)
        for column in range(job.columns):
            target[column * PANEL] = source[column]


def embed(job: EmbedJob) -> None:
    lookup = job.lookup
    for token in range(lookup.token_count):
        row, out = lookup.ids[token] - lookup.first_id, lookup.out + token * lookup.columns
        if 0 <= row < lookup.rows:
            panel, lane = place(row, lookup.gate_count, job.interleaved)
            values = job.values + (panel * lookup.columns * PANEL + lane)
            for column in range(lookup.columns):
                out[column] = read_float(values + column * PANEL) * lookup.scale
        else:
            for column in range(lookup.columns):
                out[column] = 0.0


@routine
def place(row: int, gate_count: int, interleaved: bool) -> tuple[int, int]:
    """The panel and the lane of a row."""
    if gate_count:
        panel, lane = row % gate_count // HALF, row % gate_count % HALF + row // gate_count * HALF
    else:
        panel, lane = row // PANEL, row % PANEL
    return panel, lane % HALF * 2 + lane // HALF if interleaved else lane
