import pytest

from ullage.messages.steps import SPARE_BLOCK
from ullage.scheduling.block_pool import BlockPool

KEYS = [b"first", b"second", b"third"]


@pytest.fixture
def pool():
    """Four idle blocks, of which three hold one cached prefix."""
    pool = BlockPool(4)
    blocks = pool.allocate(3)
    for block, key in zip(blocks, KEYS, strict=True):
        pool.publish(block, key)
    pool.release(blocks)
    return pool


def test_blank_blocks_go_first_and_then_a_prefix_is_evicted_from_its_end(pool):
    lengths, given = [], []
    for _ in range(4):
        given += pool.allocate(1)
        lengths.append(len(pool.lookup(KEYS)))
    assert lengths == [3, 2, 1, 0]
    assert len(set(given) - {SPARE_BLOCK}) == 4


def test_a_shared_block_is_idle_only_after_its_last_holder_lets_go(pool):
    blocks = pool.lookup(KEYS)
    pool.share(blocks)
    pool.share(blocks)
    pool.release(blocks)
    assert pool.idle_count == 1
    pool.release(blocks)
    assert pool.idle_count == 4
    with pytest.raises(AssertionError, match="released twice"):
        pool.release(blocks)


def test_reusing_a_twin_leaves_the_cached_block_cached(pool):
    cached, (twin,) = pool.lookup(KEYS), pool.allocate(1)
    pool.publish(twin, KEYS[0])
    pool.release([twin])
    assert pool.allocate(1) == [twin] and pool.lookup(KEYS) == cached
