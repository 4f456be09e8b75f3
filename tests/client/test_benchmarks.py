"""The arithmetic and the checks of benchmarks/, which decide what the project claims."""

from dataclasses import fields
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import contest, results
from benchmarks.contenders import Peers, Setup
from benchmarks.cpu_ceilings import Ceilings
from benchmarks.limits import limits
from benchmarks.quantization import divergences
from benchmarks.report import write_report
from benchmarks.results import Accuracy, Limits, Ratio, Rounds, Series, WidthResults, ratio
from benchmarks.widths import WIDTHS
from benchmarks.workloads import SHORT_WORKLOADS, WORKLOADS, BenchmarkError, Shape, run_shape
from ullage_client.load.targets import Trace

# Each peer wins a round, and only some servers finished the last. The medians' ratio would be 2.5.
ROUNDS = {
    "ullage": Series("defaults", [30, 20, 10, 99]),
    "ik": Series("-fa on", [10, 2, 10], "Died"),
    "llama": Series("-fa off", [6, 5, 1, 1]),
}


def test_ratios_are_against_the_fastest_peer_of_each_round():
    assert ratio(ROUNDS) == Ratio(median=3, lowest=1, highest=4, round_count=3)
    assert ratio({"ullage": ROUNDS["ullage"]}) is None
    assert ratio(ROUNDS | {"vllm": Series("float32", [], "Did not start")}) is None


def test_saved_results_give_the_tables_and_the_chart(tmp_path):
    found = results.load(tmp_path, 2)
    found.of("a/<m>", "int4").workloads["A"] = Rounds("A: one stream", Limits(50, 250), ROUNDS)
    found.of("a/<m>", "int4").accuracy["llama"] = Accuracy(0.25, {"Code": 0.125}, 2, 0.5)
    write_report(found, tmp_path)

    assert results.load(tmp_path, 2) == found
    assert {
        "| int4 against Q4_0 | **3.00** (1.00–4.00; 3) |",
        "| int4 against Q4_0 | 50%, 10% |",
        "| int4 against Q4_0, A: one stream | 25.0 | 10.0 (-fa on), then failed | 3.0 (-fa off) |",
        "| llama.cpp Q4_0 | 0.25 | 0.125 | 2 | 50.0% |",
    } <= set((tmp_path / "results.md").read_text(encoding="utf-8").splitlines())
    assert {"3.00×", "Q4_0: 0.25"} <= set(ElementTree.parse(tmp_path / "<m>.svg").getroot().itertext())
    with pytest.raises(BenchmarkError, match="another folder"):
        results.load(tmp_path, 4)


def test_peers_run_at_their_best_settings_in_alternating_turns_until_outpaced(tmp_path, monkeypatch):
    asked, seconds = [], {"defaults": 0.25, "tried": 2, "best": 1, "poor": 4, "only": 2}

    def answer(launch, model, shape, sampling, prompts):
        asked.append((prompts, launch.contender))
        return [Trace(sent_at=0, chunk_times=[seconds[launch.settings]], input_tokens=shape.input_tokens)]

    monkeypatch.setattr(contest, "run_shape", answer)
    fleet = SimpleNamespace(url=lambda launch: launch, start=lambda _: {}, keep_only=lambda _: None)
    (file := tmp_path / "m-q4_0.gguf").touch()
    absent = {field.name: None for field in fields(Peers)}
    given = {"ik_settings": ["tried", "best", "poor"], "llama_settings": ["only"], "gguf_folder": tmp_path}
    peers = Peers(**absent | given | {"ik_server": file, "llama_server": file})
    found = WidthResults(trials={"C": {"ik": {"tried": 1000}}})
    contest.Contest(Setup("m", WIDTHS["int4"], 2, peers), fleet, found, print).run(
        SHORT_WORKLOADS["C"], None, 2, 60
    )

    assert found.trials == {"C": {"ik": {"tried": 1000, "best": 1024, "poor": 256}}}
    assert found.workloads["C"].series["ik"] == Series("best", [1024, 1024])
    turns = [name for prompts, name in asked if prompts.startswith("C")]
    assert turns == ["ullage", "ik", "llama", "ik", "ullage"]
    assert ratio(found.workloads["C"].series) == Ratio(median=4, lowest=4, highest=4, round_count=2)


def test_limits_count_the_bytes_and_products_of_the_width():
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=24,
        num_attention_heads=32,
        vocab_size=49152,
    )
    with torch.device("meta"):
        weight_count = sum(each.numel() for each in LlamaForCausalLM(config).model.parameters())
    ceilings = Ceilings(bytes_per_second=1e10, flops_per_second=1e11, int8_operations_per_second=4e11)
    for width, weight_bytes, rate in (("16-bit", 2, 1e11), ("int8", 34 / 32, 4e11)):
        a, b, c = (limits(config.to_dict(), WIDTHS[width], SHORT_WORKLOADS[name], ceilings) for name in "ABC")
        assert a.bandwidth == pytest.approx(1e10 / (weight_count * weight_bytes), rel=0.02)
        assert a.arithmetic == pytest.approx(rate / (2 * weight_count), rel=0.02)
        assert b.bandwidth == pytest.approx(16 * a.bandwidth, rel=0.15)  # less the streams' own keys
        assert b.arithmetic == pytest.approx(a.arithmetic / 3, rel=0.1)  # two tokens in for each one out
        assert c.arithmetic == pytest.approx(a.arithmetic, rel=0.1)


def test_each_workload_times_its_own_phase():
    trace = Trace(sent_at=1, ended_at=9, chunk_times=[3, 4, 5, 9], input_tokens=100, output_tokens=4)
    assert [WORKLOADS[name].tokens_per_second([trace]) for name in "ABC"] == [3 / 6, 4 / 8, 100 / 2]


@pytest.mark.parametrize("shape", [Shape(7, 3), Shape(8, 2), Shape(5, 2)])
def test_a_server_that_does_other_work_fails_its_turn(triton, http, shape):
    triton.say("a", "b")  # the fake counts 7 tokens in
    run_shape(str(http.base_url), "llm", Shape(7, 2), {}, "prompts")
    with pytest.raises(BenchmarkError, match="counted"):
        run_shape(str(http.base_url), "llm", shape, {}, "prompts")


def test_divergence_is_from_the_reference():
    reference, other = torch.randn(2, 100, 9, generator=torch.Generator().manual_seed(0)).double()
    distributions = (torch.distributions.Categorical(logits=each) for each in (reference, other))
    torch.testing.assert_close(
        divergences(reference, other), torch.distributions.kl_divergence(*distributions)
    )
