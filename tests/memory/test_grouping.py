import json
import sys

import pytest
from msgspec.structs import replace

from ullage.cli.main import main
from ullage.config.limits import MIB, Limits
from ullage.memory.grouping import group_layers
from ullage.messages.state import FullGroup, KvState, WindowGroup

LIMITS = Limits(
    max_model_len=4096,
    max_num_seqs=4,
    max_num_batched_tokens=32,
    block_size=16,
    vocab_size=100,
    max_logprobs=5,
    max_queued_requests=1,
    max_queued_bytes=MIB,
)
GEMMA_3_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 131072,
    "vocab_size": 262208,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def gemma_states(layer_count):
    return [KvState(width=8, window=0 if layer % 6 == 5 else 1024) for layer in range(layer_count)]


@pytest.mark.parametrize(
    ("layer_count", "window_pages", "full_pages"), [(62, 26, 5), (48, 5, 1), (34, 29, 5)]
)
def test_every_part_of_a_page_holds_one_layer_of_its_own_group(layer_count, window_pages, full_pages):
    states = gemma_states(layer_count)
    grouping = group_layers(states, LIMITS)
    assert grouping.layout.groups == (WindowGroup(window_pages, reach=64), FullGroup(full_pages))
    tables, parts = range(window_pages + full_pages), range(0, grouping.page_width, 16)
    assert sorted(place[:2] for place in grouping.places) == [
        (table, part) for table in tables for part in parts
    ]
    assert [place.table < window_pages for place in grouping.places] == [bool(s.window) for s in states]


def test_a_window_that_covers_the_context_is_full_attention():
    grouping = group_layers(gemma_states(62), replace(LIMITS, max_model_len=1024))
    assert (grouping.layout.groups, grouping.page_width) == ((FullGroup(1),), 62 * 16)


def test_gemma_3_27b_holds_at_least_4_requests_of_32768_tokens_in_72_gib(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_3_27B))
    flags = ["--device", "cuda", "--memory-limit", "72GiB", "--max-model-len", "32768", "--json"]
    monkeypatch.setattr(sys, "argv", ["ullage", "plan", str(tmp_path), *flags])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    plan = json.loads(capsys.readouterr().out)
    count = plan["full_length_request_count"]
    assert count >= 4

    layer_bytes_per_token = 2 * 16 * 128 * 2
    assert count * (10 * 32768 + 52 * 1024) <= 62 * plan["kv_token_count"]
    (pool,) = [line for line in plan["lines"] if line["section"] == "kv"]
    assert pool["planned_bytes"] == (plan["kv_token_count"] + 16) * 62 * layer_bytes_per_token
