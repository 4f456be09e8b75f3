"""The order in which a quantised product visits its weights, whichever way it multiplies them.

The tokens are cut into blocks. A block's sums for one panel stay in the first cache, and each group of
columns is decoded once and added to all of them. So terms are added from the first group to the last.
"""

from typing import Any, NamedTuple

from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Ints, prefetch, stack_floats
from ullage_kernels.cpu.language.target import IS_ZEN, PANEL
from ullage_kernels.cpu.language.tiles import full
from ullage_kernels.cpu.language.transfers import store
from ullage_kernels.cpu.products.epilogue import write_outputs
from ullage_kernels.cpu.products.shares import Product, Share, share_of
from ullage_kernels.cpu.quantized.layout import Weights

_FEWEST_BLOCK_TOKENS, _MOST_BLOCK_TOKENS = 64, 128
_BLOCK_ELEMENTS = 384 * 1024  # of x, which stay in the second cache while the panels pass
_BLOCK_SIZE = _MOST_BLOCK_TOKENS * PANEL
_TILE_MULTIPLE = 8
_FEW_TOKENS = 4  # are bound by memory, which a core other than Zen reads faster in several streams
_STREAMS = 1 if IS_ZEN else 4
_LINE_WORDS = 16
_LOOKAHEAD_WORDS = 1536  # for all the streams together


class QuantizedJob(NamedTuple):
    product: Product
    weights: Weights
    records: Ints  # scratch, if the layout rounds x


class Block(NamedTuple):
    matrix: int
    first_token: int
    token_count: int


@inlined
def group_count(weights: Weights) -> int:
    return -(-weights.columns // weights.layout.group)


@inlined
def block_tokens(token_count: int, columns: int) -> int:
    """The size of all but the last of the blocks into which one matrix's tokens are cut."""
    most = _MOST_BLOCK_TOKENS if _MOST_BLOCK_TOKENS * columns <= _BLOCK_ELEMENTS else _FEWEST_BLOCK_TOKENS
    block_count = -(-token_count // most)
    return -(-token_count // (block_count * _TILE_MULTIPLE)) * _TILE_MULTIPLE


@routine
def multiply_part(work: tuple[QuantizedJob, Any, int], part: int, thread: int) -> None:
    """`add_group(job, block, panel, group, sums)` adds one group's products to a block's sums."""
    job, add_group, parts = work
    for matrix in range(job.product.matrix_count):
        share = share_of(job.product, matrix, part, parts)
        if share.begin < share.end:
            size = block_tokens(share.token_count, job.product.columns)
            stop = share.first_token + share.token_count
            for token in range(share.first_token, stop, size):
                _multiply_block(job, add_group, share, Block(matrix, token, min(size, stop - token)))


@routine
def _multiply_block(job: QuantizedJob, add_group: Any, share: Share, block: Block) -> None:
    weights, sums, size = job.weights, stack_floats(_BLOCK_SIZE), block.token_count * PANEL
    streams = _STREAMS if block.token_count <= _FEW_TOKENS else 1
    gap = -((share.begin - share.end) // streams)
    for first in range(share.begin, share.begin + gap):
        count = 1 if streams == 1 else -((first - share.end) // gap)
        for row in range(count * block.token_count):
            store(sums + row * PANEL, full(1, PANEL, 0.0))
        for group in range(group_count(weights)):
            for stream in range(count):
                panel = first + stream * gap
                codes = weights.codes + (panel * weights.panel_words + group * weights.layout.group_words)
                for line in range(0, weights.layout.group_words, _LINE_WORDS):
                    prefetch(codes + (_LOOKAHEAD_WORDS // streams + line))
                add_group(job, block, panel, group, sums + stream * size)
        for stream in range(count):
            panel, finished = first + stream * gap, sums + stream * size
            write_outputs(job.product, block.matrix, panel, block.first_token, block.token_count, finished)
