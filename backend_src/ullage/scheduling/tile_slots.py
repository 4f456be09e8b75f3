"""Which image tiles hold the encoder's slots, and whose parts it computes in each step.

A tile keeps its slot from its first part until its last token has been computed. A sequence takes slots in
the order of its tiles, so one that holds any can always advance, and slots go to sequences in the order in
which they asked. So nothing deadlocks, and nobody starves.
"""

from dataclasses import dataclass, field

from ullage.config.limits import Limits
from ullage.messages.engine import Tile
from ullage.messages.steps import TilePart, TileUse
from ullage.scheduling.sequence import Sequence

_Key = tuple[bytes, str | None]  # the salt is in it, so that no tenant learns what another one sent


@dataclass(eq=False)
class _Slot:
    index: int
    token_count: int
    key: _Key | None = None  # of the tile that it holds, which stays for reuse until the slot is needed
    tile: Tile | None = None  # while it has parts left
    done_count: int = 0  # of its parts
    holder_count: int = 0


@dataclass
class _Claim:
    """The tiles whose tokens a running sequence has still to compute. The first few have slots."""

    tiles: list[Tile]
    slots: list[_Slot] = field(default_factory=list)


class TileSlots:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        sizes = limits.encoder.slot_tokens if limits.encoder else ()
        self._slots = [_Slot(index, size) for index, size in enumerate(sizes)]  # longest without work first
        self._claims: dict[Sequence, _Claim] = {}
        self._asking: dict[Sequence, Tile] = {}  # for a slot for that tile, in the order of asking

    @property
    def has_claims(self) -> bool:
        return bool(self._claims)

    def lane(self, sequence: Sequence, start: int) -> int:
        """How many slots could hold the tile that its first chunk would reach, or 0 if there is none."""
        tiles = sequence.tiles_within(start, start + self._limits.max_num_batched_tokens)
        return len(self._fitting(tiles[0])) if tiles else 0

    def is_crowded(self, lane: int) -> bool:
        """Whether so many already wait for that lane's slots that others are better left in the queue."""
        rivals = (tile for other, tile in self._asking.items() if not self._claims[other].slots)
        return lane > 0 and sum(len(self._fitting(tile)) == lane for tile in rivals) >= lane

    def add(self, sequence: Sequence) -> None:
        if tiles := sequence.tiles_within(sequence.computed_count, len(sequence.tokens)):
            self._claims[sequence] = _Claim(tiles)
            self._ask(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._asking.pop(sequence, None)
        if claim := self._claims.pop(sequence, None):
            for slot in claim.slots:
                self._release(slot)

    def forget(self) -> None:
        """After a fault, no tile that has been encoded is given to another sequence."""
        for slot in self._slots:
            slot.key = None

    def ready_count(self, sequence: Sequence) -> int:
        """The known tokens that it can compute before one whose tile is not encoded yet."""
        if claim := self._claims.get(sequence):
            for index, tile in enumerate(claim.tiles):
                if index == len(claim.slots) or claim.slots[index].tile:
                    return max(0, tile.position - sequence.computed_count)
        return sequence.gap

    def use(self, sequence: Sequence, token_count: int, first_token: int) -> list[TileUse]:
        """Place the tiles of a chunk that is about to be taken, and let go of those that it finishes."""
        claim, start, uses = self._claims.get(sequence), sequence.computed_count, []
        if claim is None:
            return []
        end = start + token_count
        while claim.tiles and (tile := claim.tiles[0]).position < end:
            first, last = max(start, tile.position), min(end, tile.end)
            uses.append(
                TileUse(
                    claim.slots[0].index, first_token + first - start, first - tile.position, last - first
                )
            )
            if tile.end > end:
                break
            del claim.tiles[0]
            self._release(claim.slots.pop(0))
        if not claim.tiles:
            del self._claims[sequence]
        return uses

    def plan_parts(self) -> list[TilePart]:
        """The encoder's work for a step whose chunks are all planned. Tiles take turns, part by part."""
        limits = self._limits.encoder
        if not self._claims or limits is None:
            return []
        for sequence in self._claims:
            self._ask(sequence)
        while self._grant():
            pass
        parts: list[TilePart] = []
        work = 0
        for slot in list(self._slots):
            if (tile := slot.tile) is None:
                continue
            count = limits.part_count(tile.multiply_adds)
            work += tile.multiply_adds // count
            if work > limits.step_multiply_adds or len(parts) == self._limits.tiles_per_step:
                break
            pixels = b"" if slot.done_count else tile.pixels
            parts.append(
                TilePart(slot.index, slot.done_count, count, tile.row_count, tile.column_count, pixels)
            )
            slot.done_count += 1
            slot.tile = tile if slot.done_count < count else None
            self._send_back(slot)
        return parts

    def _ask(self, sequence: Sequence) -> None:
        """Only for a tile that the next step could reach, or it would hold a slot while text is computed."""
        claim = self._claims[sequence]
        if len(claim.slots) < len(claim.tiles):
            tile = claim.tiles[len(claim.slots)]
            if tile.position < sequence.computed_count + self._limits.max_num_batched_tokens:
                self._asking.setdefault(sequence, tile)

    def _grant(self) -> bool:
        """Give a slot to the first who can have one. Nobody joins a slot that an earlier one waits for."""
        awaited: set[_Slot] = set()
        for sequence, tile in self._asking.items():
            key = (tile.digest, sequence.request.sampling.cache_salt)
            fitting = self._fitting(tile)
            slot = next((slot for slot in fitting if slot.key == key and slot not in awaited), None)
            if slot is None:
                free = (slot for slot in fitting if not slot.holder_count)
                slot = min(free, key=lambda slot: slot.token_count, default=None)
                if slot is None:
                    awaited.update(fitting)
                    continue
                slot.key, slot.tile, slot.done_count = key, tile, 0
                self._send_back(slot)
            slot.holder_count += 1
            self._claims[sequence].slots.append(slot)
            del self._asking[sequence]
            self._ask(sequence)
            return True
        return False

    def _fitting(self, tile: Tile) -> list[_Slot]:
        return [slot for slot in self._slots if slot.token_count >= tile.token_count]

    def _send_back(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        self._slots.append(slot)

    def _release(self, slot: _Slot) -> None:
        slot.holder_count -= 1
        if slot.tile and not slot.holder_count:  # nobody wants the rest of it
            slot.key = slot.tile = None
