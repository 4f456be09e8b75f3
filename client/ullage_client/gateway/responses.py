"""The bytes of a response, as one JSON body or as server-sent events, made a choice at a time."""

import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import msgspec
from starlette.responses import Response
from tritonclient.grpc.service_pb2 import ModelStreamInferResponse

from ullage_client.channel import CUT_SHORT
from ullage_client.errors import UllageError, UnavailableError
from ullage_client.gateway.bodies import JsonObject, StreamOptions
from ullage_client.gateway.errors import error_body
from ullage_client.replies import Model, Reply, Sample
from ullage_client.requests import Options, Prompt
from ullage_client.tensors import unpack_reply
from ullage_protocol.telemetry.request_id import with_request_id


class RouteHandler(Protocol):
    """One route's part of a request: the prompts and options to send, and the shape of each choice."""

    id_prefix: str
    response_object: str
    chunk_object: str
    prompts: Sequence[Prompt]
    options: Options
    keeps_output: bool

    def full_choice(self, index: int, sample: Sample, reply: Reply) -> JsonObject: ...

    def streamed_choices(self, index: int, sample: Sample, reply: Reply) -> list[JsonObject]:
        """One chunk is sent for each. Never called again for a choice that has finished."""


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def decode_reply(response: bytes) -> Reply:
    return unpack_reply(ModelStreamInferResponse.FromString(response))


class WholeBody:
    def __init__(self, handler: RouteHandler, model: Model, request_id: str) -> None:
        self._handler = handler
        self._envelope = _envelope(handler, handler.response_object, model, request_id)
        self._usage = _Usage(handler, model)

    def parts(self, responses: Sequence[bytes]) -> Iterator[bytes]:
        """`responses` has one for each prompt, in their order."""
        yield msgspec.json.encode(self._envelope).removesuffix(b"}") + b',"choices":['
        for prompt_index, response in enumerate(responses):
            yield from self._choices(prompt_index, decode_reply(response))
        yield b'],"usage":%b}' % msgspec.json.encode(self._usage.totals())

    def _choices(self, prompt_index: int, reply: Reply) -> Iterator[bytes]:
        if not reply.finished:
            raise UnavailableError(CUT_SHORT)
        self._usage.add(prompt_index, reply)
        for index, sample in enumerate(reply.samples, prompt_index * len(reply.samples)):
            if index:
                yield b","
            yield msgspec.json.encode(self._handler.full_choice(index, sample, reply))


class EventStream:
    def __init__(
        self, handler: RouteHandler, model: Model, request_id: str, wanted: StreamOptions | None
    ) -> None:
        self._handler = handler
        self._request_id = request_id
        self._wanted = wanted or StreamOptions()
        self._chunk = _envelope(handler, handler.chunk_object, model, request_id)
        if self._wanted.include_usage:
            self._chunk["usage"] = None
        self._usage = _Usage(handler, model)
        self._finished_choices: set[int] = set()
        self._open_prompts = set(range(len(handler.prompts)))

    def of(self, prompt_index: int, reply: Reply) -> Iterator[bytes]:
        self._usage.add(prompt_index, reply)
        if self._wanted.continuous_usage_stats:
            self._chunk["usage"] = self._usage.totals()
        if reply.finished:
            self._open_prompts.discard(prompt_index)
        for index, sample in enumerate(reply.samples, prompt_index * len(reply.samples)):
            if index in self._finished_choices:
                continue
            if sample.finish_reason:
                self._finished_choices.add(index)
            yield from [
                _event(self._chunk | {"choices": (choice,)})
                for choice in self._handler.streamed_choices(index, sample, reply)
            ]

    def ending(self) -> bytes:
        if self._open_prompts:
            raise UnavailableError(CUT_SHORT)
        last = self._chunk | {"choices": [], "usage": self._usage.totals()}
        return (_event(last) if self._wanted.include_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: UllageError) -> bytes:
        """A client's exception for this event has no headers, so the event names the request."""
        fields = error_body(error)["error"] | {"request_id": self._request_id}
        if not error.from_backend:  # which names it itself
            fields["message"] = with_request_id(str(error), self._request_id)
        return _event({"error": fields})


class _Usage:
    def __init__(self, handler: RouteHandler, model: Model) -> None:
        self._keeps_output = handler.keeps_output
        self._has_reasoning = model.reply_format.splits_thoughts
        self._prompt_tokens = [0] * len(handler.prompts)
        self._completion_tokens = self._reasoning_tokens = self._cached_tokens = 0

    def add(self, prompt_index: int, reply: Reply) -> None:
        self._prompt_tokens[prompt_index] = reply.prompt_token_count
        self._cached_tokens += reply.prompt.cached_tokens if reply.prompt else 0
        if self._keeps_output:
            self._completion_tokens += sum(sample.token_count for sample in reply.samples)
            self._reasoning_tokens += sum(sample.reasoning_token_count for sample in reply.samples)

    def totals(self) -> JsonObject:
        prompt_tokens = sum(self._prompt_tokens)
        details = {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            **(details if self._has_reasoning else {}),
        }


def _envelope(handler: RouteHandler, kind: str, model: Model, request_id: str) -> JsonObject:
    return {
        "id": handler.id_prefix + request_id,
        "object": kind,
        "created": int(time.time()),
        "model": model.served_model_name,
    }


def _event(content: JsonObject) -> bytes:
    # Some clients split on every Unicode line break, so the three that JSON allows bare are escaped.
    encoded = msgspec.json.encode(content)
    if not encoded.isascii():
        for line_break in "\x85\u2028\u2029":
            encoded = encoded.replace(line_break.encode(), b"\\u%04x" % ord(line_break))
    return b"data: %b\n\n" % encoded
