"""Every family under the real scheduler, runner and seal."""

import pytest
import torch

from tests.support.allocations import allocations_during
from tests.support.bare_decoder import oracle_logits, random_ids
from tests.support.crowded_run import PROMPTS, assert_scores_match, crowded_rig, crowded_run
from tests.support.families import FAMILY_CASES
from tests.support.rig import Rig
from tests.support.tiny import TINY_VOCAB_SIZE, save_tiny
from ullage.config.settings import Settings
from ullage.memory.seal import Seal
from ullage.models.checkpoints.opening import open_checkpoint
from ullage.serving.tokenizer import load_tokenizer
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.reference.kernels import ReferenceKernels


@pytest.mark.parametrize("kernel_type", [ReferenceKernels, CpuKernels])
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_chunked_cached_and_preempted_requests_match(saved_case, name, kernel_type):
    folder, model = saved_case(name)
    assert_scores_match(model, crowded_run(folder, kernel_type))


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_the_plan_holds_under_the_seal(saved_case, name):
    rig = crowded_rig(saved_case(name)[0], CpuKernels)
    rig.generate([[5, 6, 7]], max_tokens=2)
    seal = Seal(rig.memory)
    assert (
        allocations_during(lambda: rig.generate(PROMPTS, max_tokens=4, logprobs=5, prompt_logprobs=2)) == []
    )
    assert seal.new_breach() is None


@pytest.mark.parametrize("name", FAMILY_CASES)
@pytest.mark.parametrize("quantization", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_a_request_has_the_same_bits_alone_in_a_crowd_and_taken_up_halfway(saved_case, name, quantization):
    folder, ids = saved_case(name)[0], random_ids(70, TINY_VOCAB_SIZE)
    options = {"max_tokens": 24, "logprobs": 3}
    settings = {"quantization": quantization, "max_model_len": 96}
    lone = Rig(folder, CpuKernels, cpu_threads=1, enable_prefix_caching=False, **settings)
    (alone,) = lone.generate([ids], **options)
    (replayed,) = lone.generate([ids + alone.tokens[:12]], **options | {"max_tokens": 12})
    assert replayed.scores == alone.scores[12:]

    rig = Rig(
        folder, CpuKernels, max_num_batched_tokens=23, num_gpu_blocks_override=7, cpu_threads=2, **settings
    )
    replies = rig.generate([ids[::-1], ids[5:20], ids, ids[9:], ids], **options)
    assert rig.preemption_count > 0
    assert replies[2].scores == replies[4].scores == alone.scores


@pytest.mark.parametrize("kernel_type", [ReferenceKernels, CpuKernels])
def test_a_padding_row_that_scores_highest_is_never_sampled_or_scored(tmp_path, kernel_type):
    prompt, model = [5, 6, 7], save_tiny(tmp_path, vocab_size=320)
    with torch.no_grad():
        model.lm_head.weight[300] = 5 * model.lm_head.weight[oracle_logits(model, prompt)[-1].argmax()]
    model.save_pretrained(tmp_path)
    logits = oracle_logits(model, prompt)[-1]
    assert logits.argmax() == 300

    vocab_size = load_tokenizer(open_checkpoint(Settings(model=str(tmp_path)))).size
    rig = Rig(tmp_path, kernel_type, vocab_size=vocab_size, dtype="float32")
    greedy = rig.submit(prompt, max_tokens=1, logprobs=20)
    sampled = [rig.submit(prompt, max_tokens=8, temperature=2.0, seed=seed, logprobs=20) for seed in range(8)]
    rig.run()

    expected = logits[:TINY_VOCAB_SIZE].log_softmax(0).topk(20)
    assert list(greedy.scores[0].top_ids) == expected.indices.tolist()
    assert greedy.scores[0].top_logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)
    scores = [score for reply in (greedy, *sampled) for score in reply.scores]
    assert max(max(score.token_id, *score.top_ids) for score in scores) < TINY_VOCAB_SIZE
