"""Mixed traffic, cancellations, bad requests and an engine kill each minute. Exits non-zero on any fault.

python -m benchmarks.soak --help
"""

import argparse
import asyncio
import os
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.soak_server import DEFAULT_MODEL, PrivateServer, private_server
from benchmarks.soak_traffic import Traffic
from ullage_client import AsyncClient

_MIB = 1 << 20
_MOST_MINUTES, _MOST_PER_SECOND, _MOST_OPEN = 1440, 100, 32
_ROUND_SECONDS = 60
_HUNG_SECONDS = 180
_SETTLE_SECONDS = 10
_ALLOWED_GROWTH = {
    "anonymous_bytes": 64 * _MIB,
    "descriptor_count": 8,
    "shm_bytes": 8 * _MIB,
    "process_count": 0,
}


class Footprint(NamedTuple):
    anonymous_bytes: int  # PSS would also move whenever another program maps the same libraries
    descriptor_count: int
    shm_bytes: int
    process_count: int


def _footprint(server: PrivateServer) -> Footprint:
    tree = server.tree()
    regions = sorted(
        (region for process in tree for region in process.memory_maps()), key=lambda region: region.size
    )
    # Triton unlinks its regions, so they show only as mappings. Two processes map each.
    shared = {region.path: region.size for region in regions if region.path.startswith("/dev/shm/")}
    return Footprint(
        sum(region.anonymous for region in regions),
        sum(process.num_fds() for process in tree),
        sum(shared.values()),
        len(tree),
    )


class Soak:
    def __init__(self, server: PrivateServer, traffic: Traffic, per_second: float, seed: int) -> None:
        self._server = server
        self._traffic = traffic
        self._per_second = per_second
        self._random = random.Random(seed)
        self._kill_count = 0
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []

    async def run(self, round_count: int) -> None:
        """The first round fills the pools and caches, so growth is counted from its end."""
        footprints = []
        for number in range(1, round_count + 1):
            await asyncio.gather(self._send(), self._kill())
            if self._server.process.poll() is not None:
                self.faults.append(f"the server exited with code {self._server.process.returncode}")
                return
            await self._check_idle()
            footprints.append(now := _footprint(self._server))
            print(
                f"minute {number}: {self.counts.total()} calls, {len(self.faults)} faults, "
                f"memory {now.anonymous_bytes / _MIB:.0f} MiB, {now.descriptor_count} descriptors, "
                f"/dev/shm {now.shm_bytes / _MIB:.0f} MiB, {now.process_count} processes",
                flush=True,
            )
        for name, first, last in zip(Footprint._fields, footprints[0], footprints[-1], strict=True):
            if last - first > _ALLOWED_GROWTH[name]:
                self.faults.append(f"{name} grew from {first:,} to {last:,}")

    async def _send(self) -> None:
        loop, calls = asyncio.get_running_loop(), set[asyncio.Task[None]]()
        deadline = loop.time() + _ROUND_SECONDS
        while loop.time() < deadline:
            calls = {call for call in calls if not call.done()}
            if len(calls) < _MOST_OPEN:
                calls.add(asyncio.create_task(self._call(self._random.choice(self._traffic.kinds))))
            await asyncio.sleep(self._random.expovariate(self._per_second))
        await asyncio.gather(*calls)

    async def _call(self, kind: Callable[[], Awaitable[None]]) -> None:
        try:
            await asyncio.wait_for(kind(), _HUNG_SECONDS)
        except TimeoutError:
            self.faults.append(f"{kind.__name__} hung for {_HUNG_SECONDS} s")
        except Exception as error:
            self.faults.append(f"{kind.__name__}: {error!r:.300}")
        self.counts[kind.__name__] += 1

    async def _kill(self) -> None:
        await asyncio.sleep(self._random.uniform(0.1, 0.5) * _ROUND_SECONDS)
        with suppress(psutil.NoSuchProcess, IndexError):  # the check after the round reports these
            self._random.choice(self._server.ranks()).kill()
        self._kill_count += 1

    async def _check_idle(self) -> None:
        expected = {
            "ullage_running_requests": 0,
            "ullage_waiting_requests": 0,
            "ullage_kv_used_blocks": 0,
            "ullage_allocations_after_seal_total": 0,
            "ullage_engine_restarts_total": self._kill_count,
        }
        for _ in range(_SETTLE_SECONDS):
            await asyncio.sleep(1)
            found = {name: self._server.metric(name) for name in expected}
            if found == expected:
                return
        self.faults += [
            f"{name} is {found[name]:g}, not {value}"
            for name, value in expected.items()
            if found[name] != value
        ]


async def _soak(server: PrivateServer, flags: argparse.Namespace) -> Soak:
    connector = aiohttp.TCPConnector(force_close=True)  # an idle connection would count as a leak
    async with AsyncClient(server.urls["grpc"]) as client, aiohttp.ClientSession(connector=connector) as http:
        soak = Soak(server, Traffic(client, http, server.urls, flags.seed), flags.rate, flags.seed)
        await soak.run(flags.minutes)
    return soak


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.soak",
        description=f"Soaks a server of its own on loopback, with at most {_MOST_OPEN} calls open at once.",
    )
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    add("--minutes", type=int, default=20, help=f"from 2 to {_MOST_MINUTES}; default: 20")
    add("--rate", type=float, default=2, help=f"calls a second, from 0.1 to {_MOST_PER_SECOND}; default: 2")
    add("--seed", type=int, default=0)
    add("--log", type=Path, default=Path("build/benchmarks/soak.log"), help="default: %(default)s")
    add("serve_flags", nargs="*", help="for `ullage serve`, after --")
    flags = parser.parse_args()
    if not (2 <= flags.minutes <= _MOST_MINUTES and 0.1 <= flags.rate <= _MOST_PER_SECOND):
        parser.error(
            f"--minutes must be from 2 to {_MOST_MINUTES}, and --rate from 0.1 to {_MOST_PER_SECOND}"
        )

    os.environ.pop("ULLAGE_API_KEY", None)  # the calls carry no key
    with private_server(flags.model, flags.serve_flags, flags.log) as server:
        soak = asyncio.run(_soak(server, flags))
    print(", ".join(f"{count} {kind}" for kind, count in sorted(soak.counts.items())))
    if soak.faults:
        raise SystemExit("\n".join([*soak.faults[:50], f"{len(soak.faults)} faults. See {flags.log}."]))
    print(
        "No call was lost, hung or wrong, Triton stayed up, and memory, descriptors and /dev/shm were flat."
    )


if __name__ == "__main__":
    main()
