"""A small request is admitted while a large one of any kind is held in the middle of its work."""

import asyncio
import gc
import threading
from types import SimpleNamespace

import pytest

from tests.support.tiny import byte_tokenizer
from ullage.config.limits import MIB, Limits
from ullage.grammars.translation import CompileResult
from ullage.messages.errors import InvalidRequestError
from ullage.messages.requests import Chat, Request, SamplingParams
from ullage.serving.admission import structured_outputs
from ullage.serving.admission.conversations.render_budget import SlowRenderError
from ullage.serving.admission.footprints import Screened
from ullage.serving.admission.grammar_sandbox import Sandbox
from ullage.serving.admission.input_processor import InputProcessor
from ullage.serving.admission.lanes import AdmissionLanes
from ullage.serving.tokenizer import Tokenizer
from ullage_protocol.value_types import StructuredOutput

LIMITS = Limits(
    max_model_len=64,
    max_num_seqs=1,
    max_num_batched_tokens=64,
    block_size=16,
    vocab_size=256,
    max_logprobs=0,
    max_queued_requests=8,
    max_queued_bytes=8 * MIB,
)


def with_regex(source):
    return Request("small", SamplingParams(structured_outputs=StructuredOutput("regex", source)))


SLOW = {
    "an image": lambda _: Request("slow", images=(b"a file",)),
    "a long prompt": lambda _: Request("slow" * 10_000),
    "a prompt of a few pages": lambda _: Request("slow" * 5000),
    "a long grammar": lambda index: with_regex("slow" * 10_000 + str(index)),
    "a short grammar that is slow": lambda index: with_regex(f"slow{index}"),
}


class HeldProcessor:
    """The real compiler, over a sandbox in which slow work lasts until the test ends it."""

    def __init__(self):
        self.grammar_compiler = structured_outputs.GrammarCompiler(SimpleNamespace(tokenizer=object()))
        self.held_count = 0
        self.release = threading.Event()

    def screen(self, request):
        return Screened(len(request.prompt), 0)

    def admit(self, request, grammar):
        if "slow" in request.prompt:
            self._hold()
        return grammar

    def check(self, sandbox, structure):
        if "slow" in structure.source:
            if sandbox is self.grammar_compiler._quick_sandbox:
                return None
            self._hold()
        return CompileResult(structure.source)

    def _hold(self):
        self.held_count += 1
        self.release.wait()


@pytest.mark.parametrize("kind", SLOW)
def test_a_small_schema_waits_for_no_slow_request_and_those_go_one_at_a_time(kind, monkeypatch):
    processor = HeldProcessor()
    monkeypatch.setattr(Sandbox, "check", lambda *arguments: processor.check(*arguments))

    async def scenario():
        lanes = AdmissionLanes(processor)

        def admit(request):
            return asyncio.create_task(lanes.admit(request, lanes.screen(request)))

        slow = [admit(SLOW[kind](index)) for index in range(3)]
        try:
            while not processor.held_count:
                await asyncio.sleep(0.001)
            slow.pop(0).cancel()  # its thread goes on, so its lane stays taken
            assert await asyncio.wait_for(admit(with_regex("a")), 10) == "a"
            assert await asyncio.wait_for(admit(Request("small")), 10) is None
            assert processor.held_count == 1
        finally:
            processor.release.set()
        await asyncio.gather(*slow)
        await lanes.close()

    asyncio.run(scenario())
    assert processor.held_count == 3


def test_a_conversation_that_is_slow_to_render_leaves_its_lane_to_the_others():
    tokenizer = Tokenizer(byte_tokenizer(), LIMITS.vocab_size, (2,))
    processor = InputProcessor(LIMITS, tokenizer, SimpleNamespace(tokenizer=object()))
    is_held, release = threading.Event(), threading.Event()

    def render(chat, seconds=None):
        text = chat.messages[0]["content"]
        if text == "slow":
            if seconds:
                raise SlowRenderError("Too slow.")
            is_held.set()
            release.wait()
        return text

    processor.render = render

    async def scenario():
        lanes = AdmissionLanes(processor)

        async def admit(text):
            request = Request(Chat(messages=[{"role": "user", "content": text}]))
            return (await lanes.admit(request, lanes.screen(request))).prompt_text

        slow = asyncio.create_task(admit("slow"))
        try:
            assert await asyncio.to_thread(is_held.wait, 10)
            assert await asyncio.wait_for(admit("fast"), 10) == "fast"
        finally:
            release.set()
        assert await slow == "slow"
        await lanes.close()

    asyncio.run(scenario())


def test_a_grammar_that_is_forgotten_while_its_request_waits_is_not_compiled_again(monkeypatch):
    """That would be done on the lane of the small requests, behind the lock of the slow grammars."""
    tokenizer = Tokenizer(byte_tokenizer(), LIMITS.vocab_size, (2,))
    processor, checked = InputProcessor(LIMITS, tokenizer, SimpleNamespace(tokenizer=object())), []
    monkeypatch.setattr(structured_outputs, "_CACHED_RESULTS", 1)
    monkeypatch.setattr(
        Sandbox, "check", lambda _, structure: checked.append(structure.source) or CompileResult("lark")
    )

    async def scenario():
        lanes = AdmissionLanes(processor)
        async with lanes._requests[0]._turn:
            admissions = [
                asyncio.create_task(lanes.admit(with_regex(source), Screened(0, 0))) for source in "abc"
            ]
            while len(checked) < 3:
                await asyncio.sleep(0.001)
        assert {admitted.grammar for admitted in await asyncio.gather(*admissions)} == {"lark"}
        await lanes.close()

    asyncio.run(scenario())
    assert checked == ["a", "b", "c"]


def test_the_refusal_of_a_request_that_has_left_is_not_logged(caplog):
    class RefusingProcessor(HeldProcessor):
        def admit(self, request, grammar):
            self._hold()
            raise InvalidRequestError("Too large")

    async def scenario(processor):
        lanes, request = AdmissionLanes(processor), Request("small")
        admitting = asyncio.create_task(lanes.admit(request, lanes.screen(request)))
        while not processor.held_count:
            await asyncio.sleep(0.001)
        admitting.cancel()
        await asyncio.wait([admitting])
        processor.release.set()
        await lanes.close()

    asyncio.run(scenario(RefusingProcessor()))
    gc.collect()
    assert caplog.records == []
