"""How long 16 open streams stand still when their engine is killed or hangs.

python -m benchmarks.recovery --help
"""

import argparse
import asyncio
import signal
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.soak_server import DEFAULT_MODEL, PrivateServer, private_server
from ullage_client import AsyncClient

_STREAM_COUNT = 16
_STEP_TIMEOUT_SECONDS = 10
_TOKENS_BEFORE, _TOKENS_AFTER = 16, 32


async def _stream_all(url: str, disturb: Callable[[], None]) -> tuple[list[str], list[float]]:
    """Each stream's text, and the longest silence in it."""
    behind = set(range(_STREAM_COUNT))

    async def read(client: AsyncClient, index: int) -> tuple[str, float]:
        text, token_count, times = "", 0, []
        async for reply in client.stream(
            f"Story {index}. Once upon a time, in a small town by the sea,",
            max_tokens=_TOKENS_BEFORE + _TOKENS_AFTER,
            ignore_eos=True,
            temperature=index % 2,
            seed=index,
        ):
            times.append(time.monotonic())
            text, token_count = text + reply.text, token_count + reply.samples[0].token_count
            if token_count >= _TOKENS_BEFORE and index in behind:
                behind.remove(index)
                if not behind:
                    disturb()
        return text, max((later - earlier for earlier, later in pairwise(times)), default=0.0)

    async with AsyncClient(url) as client:
        results = await asyncio.gather(*(read(client, index) for index in range(_STREAM_COUNT)))
    return [text for text, _ in results], [silence for _, silence in results]


def _measure(server: PrivateServer, round_count: int) -> None:
    url = server.urls["grpc"]
    undisturbed, _ = asyncio.run(_stream_all(url, lambda: None))
    # An exit is seen at once. A hang is seen when its step's deadline passes.
    for number, detection_seconds in ((signal.SIGKILL, 0), (signal.SIGSTOP, _STEP_TIMEOUT_SECONDS)):
        firsts, lasts = [], []
        for _ in range(round_count):
            texts, silences = asyncio.run(_stream_all(url, partial(server.ranks()[-1].send_signal, number)))
            if texts != undisturbed:
                raise SystemExit(f"After {number.name} a stream's text changed. See {server.log_path}.")
            firsts.append(min(silences) - detection_seconds)
            lasts.append(max(silences) - detection_seconds)
        print(
            f"{number.name}: the first stream moved again {statistics.median(firsts):.1f} s after detection "
            f"and the last {statistics.median(lasts):.1f} s (medians of {round_count}; at worst "
            f"{max(lasts):.1f} s). All {_STREAM_COUNT} texts were unchanged."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.recovery",
        description="Starts its own server on loopback, kills and stops the engine, and times the pause.",
    )
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    add("--rounds", type=int, choices=range(1, 5), default=3, help="more would meet the restart limit")
    add("--log", type=Path, default=Path("build/benchmarks/recovery.log"), help="default: %(default)s")
    add("serve_flags", nargs="*", help="for `ullage serve`, after --")
    flags = parser.parse_args()
    serve_flags = [*flags.serve_flags, f"--step-timeout-seconds={_STEP_TIMEOUT_SECONDS}"]
    with private_server(flags.model, serve_flags, flags.log) as server:
        _measure(server, flags.rounds)


if __name__ == "__main__":
    main()
