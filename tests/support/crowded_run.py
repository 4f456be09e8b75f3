"""The shortest run that chunks a prompt, reuses a cached prefix and preempts."""

import torch

from tests.support.bare_decoder import oracle_logits, random_ids
from tests.support.rig import Rig
from tests.support.tiny import TINY_VOCAB_SIZE

# Both fill three blocks of 16, two of them shared, and then need one more each; the pool has only five.
_IDS = random_ids(63, TINY_VOCAB_SIZE)
PROMPTS = [_IDS[:47], _IDS[:32] + _IDS[47:]]


def crowded_rig(folder, kernel_type):
    """A model with recurrent layers also has room for a few states, which may be a block apart."""
    sizes = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    rig = Rig(folder, kernel_type, dtype="float32", num_gpu_blocks_override=5, **sizes)
    if state_count := rig.pool.layout.blocks_per_state:
        rig = Rig(folder, kernel_type, dtype="float32", num_gpu_blocks_override=7 + 3 * state_count, **sizes)
        rig.scheduler._allocator.states._spacing = 1
    return rig


def crowded_run(folder, kernel_type):
    rig = crowded_rig(folder, kernel_type)
    first, second = (rig.submit(prompt, max_tokens=3, logprobs=5) for prompt in PROMPTS)
    while rig.scheduler.occupancy().running_count < 2:
        rig.loop.step()
    room_for_states = rig.pool.allocate(rig.pool.block_count - 5, rig.pool.layout.pages_per_block)
    while not rig.preemption_count and rig.loop.has_work:
        rig.loop.step()
    rig.pool.release(room_for_states)
    rig.run()
    assert second.cached_token_count == 32
    assert rig.preemption_count > 0
    return [first.scores, second.scores]


def crowded_run_on_gpu_kernels(folder):
    from ullage_kernels.gpu.kernels import GpuKernels  # only once the process knows whether it interprets

    return crowded_run(folder, GpuKernels)


def assert_scores_match(model, replies):
    assert [len(scores) for scores in replies] == [3, 3]
    for prompt, scores in zip(PROMPTS, replies, strict=True):
        ids = prompt + [score.token_id for score in scores]
        expected = oracle_logits(model, ids)[len(prompt) - 1 : -1].log_softmax(1)
        assert ids[len(prompt) :] == expected.argmax(1).tolist()
        found = torch.tensor([score.top_logprobs for score in scores])
        top_ids = torch.tensor([score.top_ids for score in scores])
        torch.testing.assert_close(found, expected.gather(1, top_ids), rtol=0, atol=1e-3)
