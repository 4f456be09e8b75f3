import json
import sys
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from ullage.cli.main import main
from ullage.config.limits import MIB, Limits
from ullage.memory.grouping import group_layers
from ullage.memory.pool import PoolShape
from ullage.messages.state import FullGroup, KvState, RecurrentState, WindowGroup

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
    grouping = group_layers(states, LIMITS, 2)
    assert grouping.layout.groups == (WindowGroup(window_pages, reach=64), FullGroup(full_pages))
    tables, parts = range(window_pages + full_pages), range(0, grouping.page_width, 16)
    assert sorted(place[:2] for place in grouping.places) == [
        (table, part) for table in tables for part in parts
    ]
    assert [place.table < window_pages for place in grouping.places] == [bool(s.window) for s in states]


def test_a_window_that_covers_the_context_is_full_attention():
    grouping = group_layers(gemma_states(62), replace(LIMITS, max_model_len=1024), 2)
    assert (grouping.layout.groups, grouping.page_width) == ((FullGroup(1),), 62 * 16)


def windowed_and_full(windowed_count, windowed_width, full_count, full_width):
    windowed, full = KvState(width=windowed_width, window=512), KvState(width=full_width)
    return [windowed] * windowed_count + [full] * full_count


MIXED_WIDTHS = {  # the layers, their block tables, and the elements of padding for each position
    "narrow full layers": (windowed_and_full(50, 4096, 10, 2048), 11, 0),
    "wide full layers": (windowed_and_full(12, 256, 3, 512), 3, 0),
    "an odd count of narrow layers": (windowed_and_full(25, 2048, 5, 1024), 28, 2048),
    "latents": ([KvState(width=576, planes=1)] * 61, 1, 0),
    "latents beside heads": ([KvState(width=48, planes=1), KvState(width=48, window=512)] * 2, 3, 0),
    "two widths in one group": ([KvState(width=16), KvState(width=48), KvState(width=32, window=9)], 2, 64),
}


@pytest.mark.parametrize(("states", "table_count", "padding"), MIXED_WIDTHS.values(), ids=MIXED_WIDTHS)
def test_layers_of_any_widths_have_pages_of_their_own_with_little_padding(states, table_count, padding):
    grouping = group_layers(states, LIMITS, 2)
    shape = PoolShape(grouping, SimpleNamespace(block_size=16, kv_dtype=torch.int16))
    used = sum(state.planes * state.width for state in states)
    assert (grouping.layout.pages_per_block, shape.block_bytes) == (table_count, (used + padding) * 16 * 2)

    pool = shape.allocate(1, SimpleNamespace(allocate=lambda count: torch.zeros(count, dtype=torch.uint8)))
    for state, place in zip(states, grouping.places, strict=True):
        blocks = shape.layer_blocks(pool, place)
        assert blocks.shape == (state.planes, 2 * table_count, 16 * state.width) and blocks.stride(2) == 1
        blocks[:, 1 + place.table] += 1
    assert (pool.max(), pool[:, 1 : 1 + table_count].sum()) == (1, used * 16)


def test_recurrent_layers_share_a_row_which_fills_whole_pages():
    grouping = group_layers([RecurrentState(160), KvState(width=16), RecurrentState(368)], LIMITS, 2)
    assert [grouping.places[layer].columns for layer in (0, 2)] == [slice(0, 160), slice(160, 528)]
    assert (grouping.page_bytes, grouping.layout.recurrent.pages_per_state) == (1024, 3)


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
