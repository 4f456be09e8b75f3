"""Divides one budget among several models: what each must have, and then equal parts of the rest."""

import dataclasses
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ullage.memory.reserves import HOST_MARGIN_BYTES, host_reserves
from ullage.memory.sizing import COMMON_PROCESS_BYTES, Sizing
from ullage.messages.plan import Share, format_bytes


@dataclass(frozen=True)
class Claim:
    model_name: str
    sizing: Sizing
    capped: bool  # see `Sizing.is_capped`
    budget_bytes: int  # its own, which on a GPU may be less than the one that is divided
    copy_count: int = 1


class Portion(NamedTuple):
    """What each copy of a model gets."""

    claim: Claim
    fixed_bytes: int  # weights, buffers, processes and queues
    share: Share


@dataclass(frozen=True)
class Division:
    budget_bytes: int
    common_bytes: int  # on CPU: Triton, the gateway and the margin
    portions: list[Portion]
    keeps_contexts: bool  # every model has room for one request of its full length

    @property
    def total_bytes(self) -> int:
        return self.common_bytes + sum(
            claim.copy_count * (fixed_bytes + share.pool_bytes + share.grammar_bytes)
            for claim, fixed_bytes, share in self.portions
        )


def divide(budget_bytes: int, claims: Sequence[Claim]) -> Division:
    """If not even the least fits, each model gets one request's worth, and the total passes the budget."""
    on_cpu = claims[0].sizing.device == "cpu"
    common_bytes = COMMON_PROCESS_BYTES + HOST_MARGIN_BYTES if on_cpu else 0
    counts, nothing = [claim.copy_count for claim in claims], [0] * len(claims)
    claims = _with_fewer_sequences(claims, budget_bytes, common_bytes)
    fixed = [_fixed_bytes(claim.sizing) - common_bytes for claim in claims]
    least, one_request, most = zip(*map(_pool_sizes, claims), strict=True)
    room_bytes = budget_bytes - common_bytes - _total(fixed, counts)
    spare_bytes, grammars = room_bytes - _total(one_request, counts), nothing

    if spare_bytes >= 0 and on_cpu:
        wanted = [claim.sizing.limits.max_grammar_bytes for claim in claims]
        limits = replace(claims[0].sizing.limits, max_grammar_bytes=_total(wanted, counts))
        reserves = host_reserves(spare_bytes, limits)
        grammars = _filled(nothing, wanted, counts, reserves.grammar_bytes)
        common_bytes += reserves.gateway_bytes + reserves.margin_bytes - HOST_MARGIN_BYTES
        room_bytes -= sum(reserves) - HOST_MARGIN_BYTES
    if spare_bytes >= 0:
        pools = _filled(one_request, most, counts, room_bytes)
    elif _total(least, counts) <= room_bytes:
        pools = _filled(least, one_request, counts, room_bytes)
    else:
        pools = list(one_request)
    sequence_counts = [claim.sizing.limits.max_num_seqs for claim in claims]
    portions = list(map(Portion, claims, fixed, map(Share, pools, grammars, sequence_counts)))
    return Division(budget_bytes, common_bytes, portions, spare_bytes >= 0)


def format_division(place: str, division: Division) -> str:
    def row(name: str, *cells: str) -> str:
        return f"  {name:<34}{''.join(f'{cell:>14}' for cell in cells)}"

    rows = [
        f"The budget of {format_bytes(division.budget_bytes)} in {place} is divided so, by estimate:",
        row("", "all but KV", "KV pool", "tokens"),
    ]
    for claim, fixed_bytes, share in division.portions:
        name = claim.model_name + (f", each of {claim.copy_count} copies" if claim.copy_count > 1 else "")
        tokens = claim.sizing.block_count_in(share.pool_bytes) * claim.sizing.limits.block_size
        sizes = map(format_bytes, (fixed_bytes + share.grammar_bytes, share.pool_bytes))
        rows.append(row(name, *sizes, f"{tokens:,}"))
    if division.common_bytes:
        rows.append(row("Triton, the gateway and the margin", format_bytes(division.common_bytes)))
    if division.total_bytes > division.budget_bytes:
        rows.append(
            f"  Together they need {format_bytes(division.total_bytes)}, so one may not load. "
            "Raise the limit, or lower a max_model_len."
        )
    elif not division.keeps_contexts:
        rows.append("  That is short of one full-length request each, so an unset max_model_len is lowered.")
    return "\n".join(rows)


def _with_fewer_sequences(claims: Sequence[Claim], budget_bytes: int, common_bytes: int) -> list[Claim]:
    """A model's recurrent states are sized for an equal part of the room, and not for all of it."""
    counts = [claim.copy_count for claim in claims]
    fixed = [_fixed_bytes(claim.sizing) - claim.sizing.state_table_bytes - common_bytes for claim in claims]
    room_bytes = (budget_bytes - common_bytes - _total(fixed, counts)) // sum(counts)
    return [
        dataclasses.replace(claim, sizing=claim.sizing.with_room(room_bytes, capped=claim.capped))
        for claim in claims
    ]


def _fixed_bytes(sizing: Sizing) -> int:
    return sizing.buffer_bytes + sum(line.planned_bytes for line in sizing.overhead(None))


def _pool_sizes(claim: Claim) -> tuple[int, int, int]:
    """The bytes of the smallest pool that its settings allow, of one full request, and of the largest."""
    sizing, settings = claim.sizing, claim.sizing.settings
    most = sizing.pool_bytes(sizing.wanted_block_count(capped=claim.capped))
    if sizing.device == "cuda":
        most = max(sizing.pool_bytes(1), min(most, claim.budget_bytes - _fixed_bytes(sizing)))
    if settings.num_gpu_blocks_override:
        return most, most, most
    one_request = min(most, sizing.pool_bytes(sizing.layout.blocks_needed(sizing.limits)))
    return one_request if settings.max_model_len else sizing.pool_bytes(1), one_request, most


def _total(sizes: Sequence[int], counts: Sequence[int]) -> int:
    return sum(size * count for size, count in zip(sizes, counts, strict=True))


def _filled(least: Sequence[int], most: Sequence[int], counts: Sequence[int], room_bytes: int) -> list[int]:
    """Add the same to each of `least`, up to its `most`, as far as the room goes."""

    def raised_by(extra: int) -> list[int]:
        return [min(low + extra, high) for low, high in zip(least, most, strict=True)]

    extras = range(room_bytes + 1)
    return raised_by(bisect_right(extras, room_bytes, key=lambda extra: _total(raised_by(extra), counts)) - 1)
