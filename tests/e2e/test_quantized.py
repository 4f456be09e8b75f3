"""SmolLM2 as auto-round exports it, through the real server, against transformers on the unpacked weights."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.e2e.oracle import TOP_COUNT, Oracle, scored
from tests.support.bare_decoder import load_decoder, oracle_logits, run_decoder
from tests.support.promises import answer, answers, assert_idle_and_sealed, mixed_requests
from tests.support.quantized_checkpoints import unpacked_model
from tests.support.quantized_exports import export
from tests.support.server import SMOLLM, Server
from ullage.config.settings import Settings
from ullage.models.checkpoints.opening import open_checkpoint

# 128 does not divide the model's 576 columns. GPTQ allows a short last group, and AWQ does not.
FORMATS = {
    "awq": {"format": "auto_awq", "scheme": "W4A16", "group_size": 64, "sym": False},
    "gptq": {"format": "auto_gptq", "scheme": "W4A16", "group_size": 128},
}
TEXT = "The keeper climbed the stairs at dusk, lit the lamp, and wrote down the weather and each ship. " * 3


def exported(folder, name):
    source = Path(open_checkpoint(Settings(model=SMOLLM)).folder)
    export(("auto_round", source, folder / name, FORMATS[name]))
    return folder / name


@pytest.mark.slow
def test_awq_in_float32_matches_transformers(tmp_path):
    folder = exported(tmp_path, "awq")
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    with Server(folder, dtype="float32", quantization="awq_marlin", max_model_len=256) as server:
        reply = scored(server, ids)
        assert_idle_and_sealed(server)

    assert Oracle(unpacked_model(folder), ids).errors_of_reply(reply, len(ids)).max() < 2e-3


def round_input(_, inputs):
    """To 8 bits in groups of 32, as the CPU kernels do beside 4-bit codes unless `dtype` is float32."""
    groups = inputs[0].split(32, dim=-1)
    scales = [group.abs().amax(-1, keepdim=True) / 120 for group in groups]
    return torch.cat(
        [(group / scale).round() * scale for group, scale in zip(groups, scales, strict=True)], -1
    )


@pytest.mark.large
def test_gptq_by_default_loses_only_what_rounding_does_and_a_crowd_changes_no_bit(tmp_path):
    folder = exported(tmp_path, "gptq")
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    requests = mixed_requests(8, max_tokens=8)
    with Server(folder, max_model_len=2048, enable_prefix_caching=False) as server:
        reply = scored(server, ids)
        alone = [answer(server, prompt, **options) for prompt, options in requests[:2]]
        assert answers(server, requests)[:2] == alone
        assert_idle_and_sealed(server)

    model = unpacked_model(folder)
    oracle = Oracle(model, ids)

    def errors(logits):
        top = logits.log_softmax(1).topk(TOP_COUNT)
        return oracle.errors(top.indices, top.values)

    assert errors(run_decoder(load_decoder(folder), ids)).max() < 2e-3
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(round_input)
    # The two are draws of the same noise, so either may be the larger.
    assert oracle.errors_of_reply(reply, len(ids)).mean() < 1.5 * errors(oracle_logits(model, ids)).mean()
