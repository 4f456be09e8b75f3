"""Sealed memory, measured from outside on the whole process tree."""

import asyncio
import json
import random
import resource
import unicodedata

import openai
import psutil
import pytest

from tests.support.original_layouts import save_qwen
from tests.support.promises import (
    EVERY_OPTION,
    MIB,
    PssWatch,
    answers,
    assert_idle_and_sealed,
    rss_bytes,
    tree_of,
)
from tests.support.server import Server, wait_until
from tests.support.vocabularies import QWEN_VOCAB_SIZE, write_qwen_tiktoken
from ullage_client import AsyncClient, OverloadedError, Reply

LIMIT_BYTES = 1920 * MIB
SLOT_COUNT, CONTEXT, BLOCK_SIZE = 4, 96, 16


@pytest.fixture(scope="module")
def limited_server():
    settings = {"max_num_seqs": SLOT_COUNT, "max_model_len": CONTEXT, "max_num_batched_tokens": 128}
    with Server(memory_limit=LIMIT_BYTES, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Serves a tiny first-generation Qwen with 512 positions, laid out as published. With it, tiktoken."""
    folder = tmp_path_factory.mktemp("qwen")
    save_qwen(folder, vocab_size=QWEN_VOCAB_SIZE)
    encoding = write_qwen_tiktoken(folder)
    generation = {"chat_format": "chatml", "max_window_size": 384, "top_k": 0, "top_p": 0.8}
    generation |= {"eos_token_id": encoding.eot_token, "max_new_tokens": 512, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    with Server(folder, served_model_name="qwen", max_num_seqs=4, max_queued_requests=32) as server:
        yield server, encoding


def heaviest_requests(count, seed):
    """Each fills the context, and no two share a prefix. Most have the longest prompts, so that the long
    prefills run among the others' decodes."""
    generator, requests = random.Random(seed), []
    for index in range(count):
        reply_count = (2, 12, 2, 6)[index % 4]
        options = EVERY_OPTION | {
            "max_tokens": reply_count,
            "ignore_eos": True,
            "logprobs": 20,
            "prompt_logprobs": 20,
            "allowed_token_ids": list(range(0, 49152, 16)),
            "structured_outputs": {"regex": "[a-z ]{400,}"},
        }
        requests.append((generator.choices(range(49152), k=CONTEXT - reply_count), options))
    return requests


def assert_all_fill_the_context(replies):
    lengths = {(1 + len(reply.prompt_scores) + len(reply.scores), reply.finish_reason) for reply in replies}
    assert lengths == {(CONTEXT, "length")}


def test_a_load_of_ten_pools_finishes_inside_the_memory_limit(limited_server):
    server = limited_server
    request_count = 10 * int(server.metric("ullage_kv_capacity_blocks")) * BLOCK_SIZE // CONTEXT
    with PssWatch(server) as pss:
        assert_all_fill_the_context(answers(server, heaviest_requests(request_count, seed=0)))
    assert pss.peak_bytes <= server.metric("ullage_planned_memory_bytes") <= LIMIT_BYTES
    assert pss.growth_bytes < 64 * MIB
    assert server.metric("ullage_engine_restarts_total") == 0
    assert_idle_and_sealed(server)


def test_oom_after_profiling_cannot_happen_when_a_neighbour_takes_all_free_memory(limited_server):
    """A limit on the engine's address space for data, 8 MiB above its size, stands in for the neighbour."""
    (pid,) = limited_server.engine_pids()
    engine = psutil.Process(pid)
    before = engine.rlimit(resource.RLIMIT_DATA)
    engine.rlimit(resource.RLIMIT_DATA, (engine.memory_info().data + 8 * MIB, before[1]))
    assert_all_fill_the_context(answers(limited_server, heaviest_requests(SLOT_COUNT, seed=1)))
    assert limited_server.engine_pids() == [pid]
    engine.rlimit(resource.RLIMIT_DATA, before)
    assert_idle_and_sealed(limited_server)


def test_creeping_oom_chats_grow_to_the_context_are_then_refused_and_leave_nothing_behind(qwen):
    server, encoding = qwen
    api = openai.OpenAI(base_url=f"http://{server.openai_url}/v1", api_key="unused", max_retries=0)

    def prompt_of(messages):
        turns = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
        text = unicodedata.normalize("NFC", f"{turns}<|im_start|>assistant\n")
        return encoding.encode(text, allowed_special="all")

    def chat_until_refused(seed):
        messages = [{"role": "system", "content": f"Chat {seed}."}, {"role": "user", "content": "你好"}]
        while len(prompt := prompt_of(messages)) < 512:
            reply = api.chat.completions.create(
                model="qwen", messages=messages, max_tokens=40, seed=seed, extra_body={"ignore_eos": True}
            )
            assert reply.usage.prompt_tokens == len(prompt)
            assert reply.usage.total_tokens == min(len(prompt) + 40, 512)
            messages += [reply.choices[0].message.to_dict(), {"role": "user", "content": "Go on."}]
        assert len(messages) > 6
        with pytest.raises(
            openai.BadRequestError, match=f"has {len(prompt)} tokens, but max_model_len is 512"
        ):
            api.chat.completions.create(model="qwen", messages=messages)

    with api:
        chat_until_refused(0)
        block_count = server.metric("ullage_kv_capacity_blocks")
        with PssWatch(server) as pss:
            for seed in range(1, 9):
                chat_until_refused(seed)
    assert pss.growth_bytes < 16 * MIB
    assert server.metric("ullage_kv_capacity_blocks") == block_count
    assert server.metric("ullage_engine_restarts_total") == 0
    assert_idle_and_sealed(server)


def test_300_requests_at_4_slots_are_answered_or_refused_and_leave_nothing_behind(qwen):
    server, _ = qwen
    options = {"max_tokens": 200, "temperature": 0, "ignore_eos": True}

    def descriptor_count():
        return sum(process.num_fds() for process in tree_of(server))

    async def burst():
        async with AsyncClient(server.grpc_url) as client:
            expected = await client.generate("Hello", **options)
            first_count, first_bytes = descriptor_count(), rss_bytes(server)
            calls = (client.generate("Hello", **options) for _ in range(300))
            return expected, first_count, first_bytes, await asyncio.gather(*calls, return_exceptions=True)

    expected, first_count, first_bytes, outcomes = asyncio.run(burst())

    answered = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
    refused = [outcome for outcome in outcomes if isinstance(outcome, OverloadedError)]
    assert len(answered) + len(refused) == 300
    assert len(answered) >= 36 and all(reply == expected for reply in answered)
    assert refused and "36 requests" in str(refused[0])
    assert_idle_and_sealed(server)
    wait_until(lambda: server.metric("ullage_refusals_total", code="overloaded") == len(refused))
    wait_until(lambda: descriptor_count() <= first_count)
    assert rss_bytes(server) - first_bytes < 64 * MIB
