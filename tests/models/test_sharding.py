"""Ranks run as threads here; what they compute must not depend on how they are connected."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.support.bare_decoder import load_decoder, random_ids, run_decoder
from tests.support.families import FAMILY_CASES
from tests.support.tiny import TINY_VOCAB_SIZE
from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from ullage.messages.errors import LoadError
from ullage.models.checkpoints.mapped_file import MappedFile
from ullage.models.sharding import check_rank_count, valid_sizes


class ThreadRank:
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier

    def all_reduce(self, x):
        x.copy_(sum(self._exchange(x)))

    def gather_columns(self, part):
        return torch.cat(self._exchange(part), dim=1)

    def _exchange(self, part):
        self._board[self.rank] = part.clone()
        self._barrier.wait()
        parts = list(self._board)
        self._barrier.wait()
        return parts


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    "name",
    [*FAMILY_CASES, "llama-biases", "nemotron_h-biases", "deepseek_v3-direct-queries", "internlm2-biases"],
)
def test_every_rank_gives_the_logits_of_the_whole_model(saved_case, name, size):
    folder, _ = saved_case(name)
    ids = random_ids(60, TINY_VOCAB_SIZE)
    board, barrier = [None] * size, threading.Barrier(size, timeout=60)
    decoders = [load_decoder(folder, group=ThreadRank(rank, board, barrier)) for rank in range(size)]
    expected = run_decoder(load_decoder(folder), ids)
    with ThreadPoolExecutor(size) as pool:
        for logits in pool.map(lambda decoder: run_decoder(decoder, ids, (50, 1, 9)), decoders):
            torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["llama2", "mixtral", "granitemoe"])
def test_a_rank_reads_only_its_slice(saved_case, monkeypatch, name):
    """A quarter of the file, and a little more for the norms, routers and KV heads that ranks replicate."""
    folder, _ = saved_case(name)
    counts, copy = [], MappedFile.copy
    monkeypatch.setattr(MappedFile, "copy", lambda file, view: counts.append(view.nbytes) or copy(file, view))
    load_decoder(folder, group=SimpleNamespace(rank=1, size=4))
    assert 0.22 < sum(counts) / (folder / "model.safetensors").stat().st_size < 0.3


def spec_of(head_count, kv_head_count, *feed_forwards):
    mixer = AttentionSpec(head_count=head_count, kv_head_count=kv_head_count, head_size=64)
    layers = tuple(LayerSpec(mixer=mixer, feed_forward=feed_forward) for feed_forward in feed_forwards)
    return DecoderSpec(layers=layers, hidden_size=576, vocab_size=100, max_positions=8)


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do():
    with pytest.raises(LoadError, match=r"tensor_parallel_size 2 .* Use one of: 1, 3\.$"):
        check_rank_count(spec_of(9, 3, MlpSpec(size=1536)), 2)
    assert valid_sizes(spec_of(28, 4, MlpSpec(size=7 * 64))) == [1, 2, 4, 28]


def test_every_kind_of_layer_has_a_say_in_the_sizes():
    experts = ExpertsSpec(count=3, top_k=1, size=24, shared=MlpSpec(size=12))
    with pytest.raises(
        LoadError, match=r"an MLP of 64 and experts of 24 with a shared one of 12.*: 1, 2, 4\.$"
    ):
        check_rank_count(spec_of(16, 16, MlpSpec(size=64), experts), 8)
