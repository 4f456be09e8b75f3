"""A model is credited with the work that a token does in it: a mixture, with its chosen experts' only."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from benchmarks.operation_counts import active_weight_bytes, prefill_flops
from tests.support.tiny import save_tiny


@pytest.mark.parametrize("chosen_count", [1, 3])
def test_one_token_costs_what_torch_counts_in_transformers(tmp_path, chosen_count):
    model = save_tiny(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=chosen_count, head_dim=32)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([[5]]))
    config, product_flops = model.config.to_dict(), counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    assert active_weight_bytes(config) == product_flops  # two bytes and two operations for each weight
    head_flops, attention_flops = 2 * model.lm_head.weight.numel(), 2 * 2 * 4 * 32
    assert prefill_flops(config, 1) == product_flops - head_flops + attention_flops


def test_a_hybrid_is_credited_with_the_matrices_that_it_has_in_transformers():
    with torch.device("meta"):
        model = Qwen3_5ForCausalLM(
            Qwen3_5TextConfig(num_hidden_layers=8, num_attention_heads=12, head_dim=64)
        )
    weight_count = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
    config = model.config.to_dict()

    assert active_weight_bytes(config) == 2 * weight_count
    assert prefill_flops(config, 1) == 2 * (weight_count - model.lm_head.weight.numel()) + 2 * 2 * 12 * 64
