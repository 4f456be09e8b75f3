"""The arithmetic and the checks of benchmarks/, which decide what the project claims."""

from xml.etree import ElementTree

import pytest
import torch

from benchmarks import chart, results, tables
from benchmarks.quantization import divergences
from benchmarks.results import ModelResults, Ratio, Results, Series, ratio
from benchmarks.workloads import WORKLOADS, BenchmarkError, Shape, run_shape
from ullage_client.load.targets import Trace

# The medians' ratio would be 2.0. The last of Ullage's rounds has no partner.
ROUNDS = {"ullage": Series("defaults", [30, 20, 10, 99]), "llama": Series("F16", [10, 5, 10], "Died")}


def test_ratios_are_taken_within_rounds():
    assert ratio(ROUNDS, "ullage", "llama") == Ratio(median=3, lowest=1, highest=4, round_count=3)
    assert ratio(ROUNDS, "ullage", "vllm") is None


def test_saved_results_give_the_table_and_the_chart(tmp_path):
    path = tmp_path / "results.json"
    results.save(Results("A&B", 2, models={"<m>": ModelResults(workloads={"A": ROUNDS})}), path)
    found = results.load(path, "A&B", 2)
    assert "| A: one stream | **3.00×** (1.00 to 4.00; 3) |" in tables.markdown(found)
    assert "10.0 (F16), then failed" in tables.markdown(found)
    assert {"3.00×", "<m>"} <= set(ElementTree.fromstring(chart.svg(found)).itertext())
    assert not results.load(path, "A&B", 4).models


def test_each_workload_times_its_own_phase():
    trace = Trace(sent_at=1, ended_at=9, chunk_times=[3, 4, 5, 9], input_tokens=100, output_tokens=4)
    assert [WORKLOADS[name].tokens_per_second([trace]) for name in "ABC"] == [3 / 6, 4 / 8, 100 / 2]


@pytest.mark.parametrize("shape", [Shape(7, 3), Shape(8, 2)])
def test_a_server_that_does_less_work_fails_its_turn(triton, http, shape):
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
