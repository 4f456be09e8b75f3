"""Mixtures of experts: how they are stored, and that the promises hold whatever the routing."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.allocations import allocations_during
from tests.support.bare_decoder import load_decoder, oracle_logits, random_ids, run_decoder
from tests.support.families import EXPERT_FAMILIES
from tests.support.rig import Rig
from tests.support.tiny import TINY_VOCAB_SIZE
from ullage.config.settings import Speculation
from ullage.memory.seal import Seal
from ullage.messages.errors import LoadError
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.quantizing import INT8, INT8_VOCABULARY, quantize
from ullage_kernels.reference.kernels import ReferenceKernels

IDS = random_ids(70, TINY_VOCAB_SIZE)


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("name", EXPERT_FAMILIES)
def test_experts_load_as_transformers_holds_them_in_memory(copied_case, name):
    folder, model = copied_case(name)
    published_names = set(load_file(folder / "model.safetensors"))
    model.save_pretrained(folder, save_original_format=False)
    fused = {key for key in load_file(folder / "model.safetensors") if key.endswith("experts.down_proj")}
    assert fused and not fused & published_names

    logits = run_decoder(load_decoder(folder), IDS)

    torch.testing.assert_close(logits, oracle_logits(model, IDS), rtol=0, atol=2e-3)


@pytest.mark.parametrize("kernels_type", [ReferenceKernels, CpuKernels])
@pytest.mark.parametrize("name", ["granitemoe", "qwen2_moe"])
def test_int8_rounds_every_matrix_but_the_routers(copied_case, name, kernels_type):
    folder, model = copied_case(name)
    rounded = type(model).from_pretrained(folder)
    last = f"layers.{model.config.num_hidden_layers - 1}."
    finer = ("embed_tokens", "lm_head", f"{last}mlp", f"{last}block_sparse_moe")
    for key, weight in rounded.named_parameters():
        if weight.ndim > 1 and not key.endswith(("router.weight", "gate.weight")):
            format = INT8_VOCABULARY if any(part in key for part in finer) else INT8
            weight.data = quantize(weight.data.flatten(0, -2), format).dequantized().reshape_as(weight)

    logits = run_decoder(load_decoder(folder, kernels_type=kernels_type, quantization="int8"), IDS)

    torch.testing.assert_close(logits, oracle_logits(rounded, IDS), rtol=0, atol=2e-3)
    assert (logits - oracle_logits(model, IDS)).abs().max() > 1e-2


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", ["granitemoe", "qwen2_moe", "glm4_moe", "minimax_m2"])
def test_a_request_has_the_same_bits_alone_and_in_a_crowd(saved_case, name, quantization):
    folder, _ = saved_case(name)
    options = {"max_tokens": 24, "logprobs": 3, "temperature": 0.8, "seed": 5}
    settings = {"quantization": quantization, "max_model_len": 128}
    (alone,) = Rig(folder, CpuKernels, cpu_threads=1, **settings).generate([IDS], **options)

    crowded = {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 12, "cpu_threads": 2}
    rig = Rig(folder, CpuKernels, speculative_config=Speculation(prompt_lookup_min=1), **crowded, **settings)
    replies = rig.generate([IDS[::-1], IDS[5:20], IDS, IDS[9:], IDS], **options)

    assert rig.preemption_count > 0
    assert replies[2].scores == replies[4].scores == alone.scores


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_nothing_is_allocated_or_dropped_when_every_token_picks_the_same_experts(saved_case, quantization):
    folder, model = saved_case("mixtral")
    prompt = [7] * 256
    with torch.no_grad():
        router_logits = model(torch.tensor([prompt]), output_router_logits=True).router_logits
    assert [len(logits.topk(2).indices.unique()) for logits in router_logits] == [2, 2]
    rig = Rig(folder, CpuKernels, dtype="float32", quantization=quantization)
    (single,) = rig.generate([prompt[:2]], max_tokens=2, prompt_logprobs=0)
    seal, reply = Seal(rig.memory), rig.submit(prompt, max_tokens=1, prompt_logprobs=0)

    assert allocations_during(rig.loop.step) == []

    assert seal.new_breach() is None
    expected = [single.prompt_scores[0].logprob] * 255
    assert [score.logprob for score in reply.prompt_scores] == pytest.approx(expected, abs=2e-3)


def test_an_expert_that_overflows_fails_only_the_requests_that_it_serves(copied_case):
    folder, model = copied_case("mixtral")
    with torch.no_grad():
        first_router = model(torch.arange(3, 60)[:, None], output_router_logits=True).router_logits[0]
    uses_it = (first_router.topk(2).indices == 0).any(dim=1).tolist()
    name = "model.layers.0.block_sparse_moe.experts.0.w2.weight"
    edit_tensors(folder, lambda tensors: tensors[name].fill_(torch.inf))

    rig = Rig(folder, CpuKernels, dtype="float32")
    replies = rig.generate([[token] for token in range(3, 60)], max_tokens=1)

    assert set(uses_it) == {True, False}
    assert [reply.ending for reply in replies] == ["not_finite" if used else "length" for used in uses_it]


def test_a_missing_expert_is_refused_by_name(copied_case):
    folder, _ = copied_case("qwen3_moe")
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.mlp.experts.4.up_proj.weight"))
    with pytest.raises(LoadError, match=r"lack 'model\.layers\.1\.mlp\.experts\.4\.up_proj\.weight'"):
        load_decoder(folder)


@pytest.mark.parametrize("lost", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe"])
def test_a_missing_stack_of_experts_is_the_only_tensor_named(copied_case, name, lost):
    folder, model = copied_case(name)
    model.save_pretrained(folder, save_original_format=False)
    key = max(key for key in load_file(folder / "model.safetensors") if key.endswith(f"experts.{lost}"))
    edit_tensors(folder, lambda tensors: tensors.pop(key))
    with pytest.raises(LoadError, match=rf"lack '{key}'\. "):
        load_decoder(folder)


def test_glms_layer_for_predicting_further_tokens_is_left_unread(copied_case):
    folder, model = copied_case("glm4_moe")
    edit_tensors(
        folder, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    )
    torch.testing.assert_close(
        run_decoder(load_decoder(folder), IDS), oracle_logits(model, IDS), rtol=0, atol=2e-3
    )
