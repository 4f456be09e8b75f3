"""The two kinds of endpoint that can be loaded. Both stream, and count tokens as the server does."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol, cast

import aiohttp
import msgspec
from msgspec import Struct

from ullage_client.client import AsyncClient
from ullage_client.errors import UllageError, UnavailableError
from ullage_client.load.prompts import LoadRequest
from ullage_client.requests import Options
from ullage_client.tensors import DEFAULT_MODEL


class Trace(Struct):
    """One request's timings, by `time.perf_counter`, and its token counts."""

    sent_at: float
    ended_at: float = 0.0
    chunk_times: list[float] = []
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    first_chunk_tokens: int | None = None  # if the server says


class Target(Protocol):
    async def send(self, request: LoadRequest, trace: Trace) -> None:
        """Fills in `trace`, or raises UllageError."""


@asynccontextmanager
async def open_target(
    url: str, model: str | None, sampling: Mapping[str, Any], api_key: str | None = None
) -> AsyncIterator[Target]:
    """`http://host:port` is an OpenAI-compatible server; a bare `host:port` is Triton's gRPC port."""
    if not url.startswith(("http://", "https://")):
        async with AsyncClient(url) as client:
            yield _TritonTarget(client, cast(Options, {"model": model or DEFAULT_MODEL, **sampling}))
        return
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # a reused connection may be half closed
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
        fields = {"model": model or await _first_model(session, base_url), **sampling}
        yield _OpenAiTarget(session, f"{base_url}/completions", fields)


class _TritonTarget:
    def __init__(self, client: AsyncClient, options: Options) -> None:
        self._client = client
        self._options = options

    async def send(self, request: LoadRequest, trace: Trace) -> None:
        options = self._options.copy()
        options["max_tokens"] = request.max_tokens
        async for reply in self._client.stream(request.prompt, **options):
            if token_count := sum(sample.token_count for sample in reply.samples):
                trace.chunk_times.append(time.perf_counter())
                trace.first_chunk_tokens = trace.first_chunk_tokens or token_count
            trace.input_tokens = reply.prompt_token_count
            trace.output_tokens += token_count


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _OpenAiTarget:
    def __init__(self, session: aiohttp.ClientSession, url: str, fields: Mapping[str, Any]) -> None:
        self._session = session
        self._url = url
        stream_options = {**fields.get("stream_options", {}), "include_usage": True}
        self._fields = {**fields, "stream": True, "stream_options": stream_options}

    async def send(self, request: LoadRequest, trace: Trace) -> None:
        body = self._fields | {"prompt": request.prompt, "max_tokens": request.max_tokens}
        try:
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise UllageError(
                        f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}"
                    )
                async for line in response.content:
                    if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                        _record(msgspec.json.decode(event, type=_Chunk), trace)
        except (aiohttp.ClientError, ValueError) as error:
            raise UnavailableError(f"{type(error).__name__}: {error}") from None
        if not trace.output_tokens:
            raise UllageError("The stream ended without `usage`, so its tokens cannot be counted.")


def _record(chunk: _Chunk, trace: Trace) -> None:
    if chunk.error:
        raise UllageError(str(chunk.error)[:300])
    # An empty chunk that only carries the finish reason is no token, unless it is the only chunk.
    if any(choice.text or not choice.finish_reason or not trace.chunk_times for choice in chunk.choices):
        trace.chunk_times.append(time.perf_counter())
        if chunk.usage and len(trace.chunk_times) == 1:
            trace.first_chunk_tokens = chunk.usage.completion_tokens
    if chunk.usage:
        trace.input_tokens, trace.output_tokens = chunk.usage.prompt_tokens, chunk.usage.completion_tokens


async def _first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    try:
        timeout = aiohttp.ClientTimeout(total=30)
        async with session.get(f"{base_url}/models", timeout=timeout, raise_for_status=True) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise UnavailableError(f"{base_url}/models named no model ({error}). Is the server up?") from None
