"""The load generator, `ullage bench` and `ullage chat`."""

import asyncio
import json

import pytest
import typer
from typer.testing import CliRunner

from tests.client.fake_triton import HANG, step
from tests.support.server import free_port
from ullage.cli.bench import bench
from ullage.cli.chat import chat
from ullage_client.load.arrivals import LoadRun
from ullage_client.load.prompts import made_up_requests
from ullage_client.load.summary import LatencyTarget, per_token_seconds, summarize
from ullage_client.load.targets import Trace


def invoke(command, *arguments, typed=None):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], input=typed, catch_exceptions=False
    )


def test_the_summary_matches_a_worked_example():
    traces = [
        Trace(0, 4, [1, 2, 4], 10, 4),
        Trace(1, 6, [4, 5], 10, 2),  # a late first token
        Trace(1, 9, [2, 9], 10, 2),  # too slow a pace
        Trace(2, 10, [3], 10, 1, "Broke"),
    ]
    summary = summarize(traces, LatencyTarget(first_token_seconds=2, per_token_seconds=1))
    assert (summary.completed, summary.errors, summary.duration_seconds) == (3, {"Broke": 1}, 10)
    assert (summary.output_tokens_per_second, summary.total_tokens_per_second) == (0.8, 3.8)
    assert (summary.first_token_seconds.p50, summary.between_tokens_seconds.p50) == (1, 1.5)
    assert summary.first_token_seconds.p99 == pytest.approx(2.96)
    assert summary.goodput_per_second == 0.1


def test_tokens_that_came_with_the_first_chunk_make_the_pace_no_faster():
    assert per_token_seconds(Trace(0, 9, [1, 5, 9], 10, 7, first_chunk_tokens=3)) == 2


def test_prompts_share_their_prefix_and_no_more():
    requests = made_up_requests(20, 30, 1, shared_prefix_tokens=10, seed=0)
    prompts = [request.prompt.split() for request in requests]
    assert {len(words) for words in prompts} == {30}
    assert [len(set(column)) == 1 for column in zip(*prompts, strict=True)] == [True] * 10 + [False] * 20
    assert len(set(requests)) == 20


class Gate:
    """Answers nothing until `width` requests are open."""

    def __init__(self, width):
        self.barrier, self.open, self.most_open = asyncio.Barrier(width), 0, 0

    async def send(self, request, trace):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await self.barrier.wait()
        self.open -= 1
        trace.chunk_times.append(0)


def test_a_closed_loop_keeps_its_concurrency():
    gate = Gate(3)
    traces = asyncio.run(LoadRun(gate, 30, lambda: None).closed_loop(made_up_requests(9, 1, 1, seed=0), 3))
    assert (gate.most_open, [trace.error for trace in traces]) == (3, [None] * 9)


def test_poisson_arrivals_wait_for_no_answer():
    load = made_up_requests(1000, 1, 1, seed=0)
    traces = asyncio.run(LoadRun(Gate(1000), 30, lambda: None).poisson(load, 10_000, seed=0))
    assert not any(trace.error for trace in traces)
    assert traces[-1].sent_at - traces[0].sent_at == pytest.approx(
        0.1, rel=0.1
    )  # the schedule, not the clock


@pytest.mark.parametrize("route", ["openai", "triton"])
def test_bench_counts_the_servers_tokens_on_either_route(triton, http, tmp_path, route):
    triton.say("a", "b", "c")
    lines = [{"prompt": "one"}, {"prompt": "two", "max_tokens": 5}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    url = http.base_url if route == "openai" else triton.url
    result = invoke(bench, url, "--prompts", tmp_path / "in.jsonl", "--json", tmp_path / "out.json")
    record = json.loads((tmp_path / "out.json").read_text())
    assert (result.exit_code, record["completed"], record["input_tokens"], record["output_tokens"]) == (
        0,
        2,
        14,
        6,
    )
    assert "Goodput" in result.stdout
    sent = {each["text_input"]: each["sampling_parameters"]["max_tokens"] for each in triton.requests[1:]}
    assert sent == {"one": 64, "two": 5}


def test_bench_reports_failures_as_failures(triton, http):
    scripts = iter([[step("a", "stop")], [step("a"), "Broke [/b] [engine_crash]"], [HANG]])
    triton.script = lambda _: next(scripts)
    result = invoke(bench, http.base_url, "--requests", 2, "--concurrency", 1, "--timeout-seconds", 2)
    assert (result.exit_code, "0 completed, 2 failed" in result.stdout, "Broke [/b]" in result.stderr) == (
        1,
        True,
        True,
    )


def test_bench_names_the_bad_line_of_a_file(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"prompt": 1}')
    result = invoke(bench, f"127.0.0.1:{free_port()}", "--prompts", tmp_path / "in.jsonl")
    assert (result.exit_code, "Line 2" in result.stderr) == (2, True)


def test_chat_remembers_what_fits_and_strips_terminal_codes(triton):
    too_long = ["Too long. [context_length_exceeded]"]
    triton.script = lambda inputs: too_long if len(inputs["messages"]) > 4 else [step("O\x1b]k", "stop")]
    result = invoke(chat, "--url", triton.url, "--system", "S", typed="1\n2\n3\n/clear\n4\n")
    assert result.stdout == "O]k\n" * 4
    sent = ["".join(turn["content"][0] for turn in request["messages"]) for request in triton.requests]
    assert sent == ["S1", "S1O2", "S1O2O3", "S2O3", "S4"]


@pytest.mark.parametrize("command", [chat, bench])
def test_an_absent_server_is_one_line_and_a_failure(command):
    url = f"127.0.0.1:{free_port()}"
    result = invoke(command, *(["--url", url] if command is chat else [url]))
    assert (result.exit_code, url in result.stderr) == (1, True)
