"""Which KV blocks are in use, and which idle ones still hold a reusable prefix."""

from collections import OrderedDict
from collections.abc import Iterable

from ullage.messages.steps import SPARE_BLOCK


class BlockPool:
    """Reference-counted blocks. One ordered list is both the free list and the eviction order."""

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._idle = OrderedDict.fromkeys(range(SPARE_BLOCK + 1, SPARE_BLOCK + 1 + block_count))
        self.version = 0  # changes whenever a sequence that did not fit might now
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def idle_count(self) -> int:
        return len(self._idle)

    def holder_count(self, block: int) -> int:
        return self._holders.get(block, 0)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._idle.popitem(last=False)[0] for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
            if (key := self._key_of.pop(block, None)) is not None:
                del self._block_of[key]
        return blocks

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest run of leading keys."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self.holder_count(block) + 1

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full, verified block for reuse. If a twin got there first, the twin stays."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key
            self.version += 1

    def release(self, blocks: list[int]) -> None:
        self.version += 1
        # Last block first: a prefix is useless without its start, so the start is evicted last.
        for block in reversed(blocks):
            assert block in self._holders, f"block {block} was released twice"
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                self._idle[block] = None
                self._idle.move_to_end(block, last=block in self._key_of)
