"""The blocking client and the asyncio one. Each request has its own gRPC stream, so it cancels alone.

After a request's last response, its stream is read to the end before the caller hears of it. Triton 2.51
can leak a call that is cancelled just as it finishes, and then never unloads the model.
"""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from ullage_client.errors import UnavailableError, error_from_message
from ullage_client.replies import Model, Reply
from ullage_client.requests import Options, Prompt
from ullage_client.tensors import pack_description_request, pack_request, unpack_description, unpack_reply

DEFAULT_URL = "127.0.0.1:8001"
_LOOKUP_TIMEOUT_SECONDS = 5.0
_CUT_SHORT = "Triton closed the stream before the answer was complete."


class Client:
    """Safe to share between threads."""

    def __init__(self, url: str = DEFAULT_URL) -> None:
        self._url = url
        self._channel = grpc.insecure_channel(url, _channel_options(url))
        self._stub = GRPCInferenceServiceStub(self._channel)
        self._infer = _infer_method(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        (reply,) = self._replies(pack_request(prompt, options, stream=False))
        return reply

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Reply, None, None]:
        """The request is sent at the first read, and cancelled when the generator is closed."""
        return self._replies(pack_request(prompt, options, stream=True))

    def models(self) -> list[Model]:
        """The server's loaded Ullage models, each asked for its present health."""
        models = []
        with _typed_errors(self._url):
            index = self._stub.RepositoryIndex(_index_request(), timeout=_LOOKUP_TIMEOUT_SECONDS)
            for name in sorted({entry.name for entry in index.models}):
                request = service_pb2.ModelConfigRequest(name=name)
                if _is_ullage(self._stub.ModelConfig(request, timeout=_LOOKUP_TIMEOUT_SECONDS).config):
                    call = self._infer(pack_description_request(name), timeout=_LOOKUP_TIMEOUT_SECONDS)
                    models += [unpack_description(name, response) for response in call]
        return models

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _replies(self, request: service_pb2.ModelInferRequest) -> Generator[Reply, None, None]:
        call, reply = self._infer(request), None
        try:
            with _typed_errors(self._url):
                for response in call:
                    if response.error_message:
                        next(call, None)
                    reply = unpack_reply(response)  # raises the error
                    if reply.finished:
                        next(call, None)
                    yield reply
        finally:
            call.cancel()
        if reply is None or not reply.finished:
            raise UnavailableError(_CUT_SHORT)


class AsyncClient:
    """`Client` for asyncio. Create it on the loop that will use it. Cancelling a task cancels its request."""

    def __init__(self, url: str = DEFAULT_URL) -> None:
        self._url = url
        self._channel = grpc.aio.insecure_channel(url, _channel_options(url))
        self._stub = GRPCInferenceServiceStub(self._channel)
        self._infer = _infer_method(self._channel)

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        (reply,) = [reply async for reply in self._replies(pack_request(prompt, options, stream=False))]
        return reply

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Reply, None]:
        """The request is sent at the first read, and cancelled when the generator is closed."""
        return self._replies(pack_request(prompt, options, stream=True))

    async def models(self) -> list[Model]:
        """The server's loaded Ullage models, each asked for its present health."""
        models = []
        with _typed_errors(self._url):
            index = await self._stub.RepositoryIndex(_index_request(), timeout=_LOOKUP_TIMEOUT_SECONDS)
            for name in sorted({entry.name for entry in index.models}):
                request = service_pb2.ModelConfigRequest(name=name)
                answer = await self._stub.ModelConfig(request, timeout=_LOOKUP_TIMEOUT_SECONDS)
                if _is_ullage(answer.config):
                    call = self._infer(pack_description_request(name), timeout=_LOOKUP_TIMEOUT_SECONDS)
                    models += [unpack_description(name, response) async for response in call]
        return models

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _replies(self, request: service_pb2.ModelInferRequest) -> AsyncGenerator[Reply, None]:
        call, reply = self._infer(request), None
        try:
            with _typed_errors(self._url):
                while (response := await call.read()) is not grpc.aio.EOF:
                    if response.error_message:
                        await call.read()
                    reply = unpack_reply(response)  # raises the error
                    if reply.finished:
                        await call.read()
                    yield reply
        finally:
            call.cancel()
        if reply is None or not reply.finished:
            raise UnavailableError(_CUT_SHORT)


def _channel_options(url: str) -> list[tuple[str, int]]:
    on_this_host = url.startswith(("127.", "localhost:", "[::1]:", "0.0.0.0:"))
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", int(not on_this_host)),
        # gRPC's own backoff grows to two minutes: a server that took long to load would stay unseen.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 250),
    ]


def _infer_method(channel: Any) -> Any:
    """A two-way stream that sends one message is, on the wire, a unary one, which needs no writer thread."""
    return channel.unary_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        request_serializer=service_pb2.ModelInferRequest.SerializeToString,
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )


def _index_request() -> service_pb2.RepositoryIndexRequest:
    return service_pb2.RepositoryIndexRequest(ready=True)


def _is_ullage(config: Any) -> bool:
    """A unary front has the same inputs as the model behind it, but is not decoupled."""
    return config.model_transaction_policy.decoupled and any(each.name == "describe" for each in config.input)


@contextmanager
def _typed_errors(url: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        lost = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
        if error.code() in lost:
            raise UnavailableError(f"No answer from Triton's gRPC port at {url}: {error.details()}") from None
        raise error_from_message(error.details() or error.code().name) from None
