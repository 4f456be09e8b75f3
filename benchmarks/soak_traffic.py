"""The soak's kinds of call. Each returns if it ended as it should, and raises otherwise."""

import json
import random
from asyncio import timeout
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import aiohttp

from ullage_client import AsyncClient, InvalidRequestError, Options

_WORDS = ["the", "tank", "ship", "sea", "of", "a", "wine", "keeps", "room", "for", "air", "and", "heat"]
_DIGITS = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 3, "maxItems": 3}
_KNOWN_PROMPTS = ["The capital of France is", "Once upon a time", "def fibonacci(n):", "鑫 🦒 means"]
_BAD_OPTIONS: list[Options] = [
    {"logprobs": 1_000_000},
    {"temperature": -1.0},
    {"stop_token_ids": [-1]},
    {"structured_outputs": {"regex": "("}},
]


class WrongOutcomeError(Exception):
    pass


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise WrongOutcomeError(complaint)


class Traffic:
    def __init__(
        self, client: AsyncClient, http: aiohttp.ClientSession, urls: dict[str, str], seed: int
    ) -> None:
        self._client = client
        self._http = http
        self._urls = urls
        self._random = random.Random(seed)
        self._known_texts: dict[tuple[str, int], str] = {}
        self.kinds: list[Callable[[], Awaitable[None]]] = [
            self.grpc_repeated,
            self.grpc_samples_with_logprobs,
            self.grpc_json,
            self.grpc_cancelled,
            self.grpc_bad,
            self.http_stream,
            self.http_unary,
            self.http_cancelled,
            self.http_bad,
            self.openai_chat,
            self.openai_cancelled,
        ]

    async def grpc_repeated(self) -> None:
        """On CPU the same request must get the same text, across every restart."""
        prompt, seed = key = self._random.choice(_KNOWN_PROMPTS), self._random.randrange(2)
        replies = self._client.stream(prompt, max_tokens=24, ignore_eos=True, temperature=seed, seed=seed)
        text = "".join([reply.text async for reply in replies])
        _require(self._known_texts.setdefault(key, text) == text, f"a different text for {key}: {text!r}")

    async def grpc_samples_with_logprobs(self) -> None:
        reply = await self._client.generate(
            self._prompt(), n=3, max_tokens=8, ignore_eos=True, top_p=0.9, logprobs=5, prompt_logprobs=5
        )
        _require([len(sample.logprobs or ()) for sample in reply.samples] == [8] * 3, "tokens are missing")
        _require(len(reply.prompt_logprobs or ()) == reply.prompt_token_count - 1, "scores are missing")

    async def grpc_json(self) -> None:
        reply = await self._client.generate(
            self._prompt(), structured_outputs={"json": _DIGITS}, max_tokens=200
        )
        _require(len(json.loads(reply.text)) == 3, f"{reply.text!r} breaks its schema")

    async def grpc_cancelled(self) -> None:
        async with self._patience(), aclosing(self._client.stream(self._prompt(), max_tokens=64)) as replies:
            async for _ in replies:
                pass

    async def grpc_bad(self) -> None:
        with suppress(InvalidRequestError):
            if self._random.random() < 0.2:
                await self._client.generate("word " * 200_000)
            else:
                await self._client.generate(self._prompt(), **self._random.choice(_BAD_OPTIONS))
            raise WrongOutcomeError("a bad request was answered")

    async def http_stream(self) -> None:
        status, text = await self._post("http", "v2/models/llm/generate_stream", self._body(stream=True))
        events = [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data:")]
        _require(status == 200 and sum(event.get("num_output_tokens", 0) for event in events) == 12, text)

    async def http_unary(self) -> None:
        status, text = await self._post("http", "v2/models/llm_unary/generate", self._body(stream=False))
        _require(status == 200 and json.loads(text)["num_output_tokens"] == 12, text)

    async def http_cancelled(self) -> None:
        async with self._patience():
            body = self._body(stream=True) | {"max_tokens": 64}
            await self._post("http", "v2/models/llm/generate_stream", body)

    async def http_bad(self) -> None:
        body = self._body(stream=False) | {
            "sampling_parameters": self._random.choice(["{", '{"top_p": "x"}'])
        }
        status, text = await self._post("http", "v2/models/llm_unary/generate", body)
        _require(status == 400, f"{status} {text}")

    async def openai_chat(self) -> None:
        status, text = await self._post("openai", "v1/chat/completions", self._chat(12))
        _require(status == 200 and text.rstrip().endswith("[DONE]") and '"error":' not in text, text)

    async def openai_cancelled(self) -> None:
        async with self._patience():
            await self._post("openai", "v1/chat/completions", self._chat(64))

    @asynccontextmanager
    async def _patience(self) -> AsyncIterator[None]:
        """Give up at any stage: while queued, in the prompt, or in the reply."""
        with suppress(TimeoutError):
            async with timeout(10 ** self._random.uniform(-2.5, 0.3)):
                yield

    def _prompt(self) -> str:
        opening = "Go on with this list of words, and do not stop until you are told to do so, please: "
        return opening + " ".join(self._random.choices(_WORDS, k=self._random.choice([2, 10, 30, 120])))

    def _body(self, *, stream: bool) -> dict[str, Any]:
        asked = {"max_tokens": 12, "ignore_eos": True, "return_num_output_tokens": True}
        return {"text_input": self._prompt(), "stream": stream, **asked}

    def _chat(self, max_tokens: int) -> dict[str, Any]:
        messages = [{"role": "user", "content": self._prompt()}]
        return {"model": "llm", "messages": messages, "max_tokens": max_tokens, "stream": True}

    async def _post(self, protocol: str, path: str, body: dict[str, Any]) -> tuple[int, str]:
        async with self._http.post(f"http://{self._urls[protocol]}/{path}", json=body) as response:
            return response.status, await response.text()
