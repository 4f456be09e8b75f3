"""How long a running stream waits while a long prompt is taken in, at several chunk sizes."""

import random
from itertools import pairwise

from benchmarks.bare_engine import BareEngine
from benchmarks.soak_server import DEFAULT_MODEL
from ullage.config.settings import Settings

_PROMPT_TOKENS = 2048


def main() -> None:
    for chunk_size in (64, 128, 256, 512):
        engine = BareEngine(
            Settings(
                model=DEFAULT_MODEL, max_model_len=2304, max_num_seqs=2, max_num_batched_tokens=chunk_size
            )
        )
        running = engine.submit([1000], 200)
        engine.loop.step()
        newcomer = engine.submit(random.choices(range(1000, 9000), k=_PROMPT_TOKENS), 1)
        step_count = 0
        while not newcomer.tokens:
            engine.loop.step()
            step_count += 1
        rate = _PROMPT_TOKENS / (newcomer.times[0] - newcomer.sent_at)
        longest_wait = max(later - earlier for earlier, later in pairwise(running.times))
        print(
            f"Chunks of {chunk_size}: {rate:.0f} prompt tokens/s. The running stream got "
            f"{len(running.tokens) - 1} tokens in {step_count} steps. Longest wait: {longest_wait:.2f} s.",
            flush=True,
        )


if __name__ == "__main__":
    main()
