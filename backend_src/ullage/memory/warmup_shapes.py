"""Steps of many sizes, because cuBLAS picks a kernel by shape and loads it onto the device at first use."""

from collections.abc import Iterator

from ullage.config.limits import Limits
from ullage.memory.worst_steps import blank_part
from ullage.messages.steps import Chunk, Runner, StepPlan

_MOST_ROWS = 256  # logits come in tiles, so more rows bring no new shape


def warm_up_shapes(runner: Runner, limits: Limits) -> None:
    """Every size would take minutes. Sizes a quarter apart cost about five of the largest step."""
    longest = limits.max_model_len - 1
    for token_count in _token_counts(min(limits.max_num_batched_tokens, limits.max_num_seqs * longest)):
        sizes = [min(longest, token_count - taken) for taken in range(0, token_count, longest)]
        # No slot is assigned: its tables hold only ids in range, and scoring writes to none of them.
        chunks = [
            Chunk(slot, 0, size, size if token_count <= _MOST_ROWS else 1, 0, 0, 0, 0, False)
            for slot, size in enumerate(sizes)
        ]
        runner.launch(StepPlan(chunks=chunks))
        runner.collect()
    if (encoder := limits.encoder) and encoder.max_pixels:  # a picture's last band can have any size
        for token_count in _token_counts(encoder.band_tokens):
            runner.launch(
                StepPlan(tile_parts=[blank_part(limits, len(encoder.slot_tokens) - 1, token_count)])
            )
            runner.collect()


def _token_counts(end: int) -> Iterator[int]:
    count = 2
    while count < end:
        yield count
        count += max(1, count // 4)
