"""A Triton request once it has been read, and the ways in which it can be answered."""

import logging
from typing import Literal, Protocol

from msgspec import Struct

from ullage.messages.errors import (
    InvalidRequestError,
    RequestCancelledError,
    RequestError,
    UnavailableError,
)
from ullage.messages.requests import Request

logger = logging.getLogger("ullage")

Outputs = dict[str, list[str | int | float]]  # the elements of each output tensor, by name


class Generate(Struct, frozen=True, kw_only=True, tag=True):
    request: Request
    stream: bool
    prepend_prompt: bool
    output_names: frozenset[str]  # switched on by an input, and also among the outputs that Triton wants
    use_generation_config: bool
    given_sampling_keys: frozenset[str]


class Describe(Struct, frozen=True, tag=True):
    output_names: frozenset[str]


class Failure(Struct, frozen=True):
    status: Literal["INVALID_ARG", "UNAVAILABLE", "CANCELLED", "INTERNAL"]  # a `TritonError` code
    message: str


class Unreadable(Struct, frozen=True, tag=True):
    """A request whose inputs were refused. It takes the same path as the others, to be counted."""

    failure: Failure


Call = Generate | Describe | Unreadable


class StreamedEchoError(InvalidRequestError):
    """vllm_backend's clients match this text in full, so it alone is sent without its code."""

    def __init__(self) -> None:
        super().__init__(
            "Error generating stream: When streaming, `exclude_input_in_output` = False is not allowed."
        )


class Cancellable(Protocol):
    @property
    def running(self) -> bool: ...

    def cancel(self) -> None: ...


class Caller(Protocol):
    """Whoever waits for a call's responses. It hears one ending: a final `send`, or `fail`."""

    def watch(self, work: Cancellable) -> None:
        """Cancel `work` if the caller goes away before the ending."""

    async def send(self, outputs: Outputs, *, final: bool) -> None: ...

    async def fail(self, failure: Failure) -> None: ...


def failure_of(error: Exception) -> Failure:
    """The code rides in the message, because nothing else reaches a client on a gRPC stream."""
    match error:
        case StreamedEchoError():
            return Failure("INVALID_ARG", str(error))
        case InvalidRequestError():
            return Failure("INVALID_ARG", f"{error} [{error.code}]")
        case UnavailableError():
            return Failure("UNAVAILABLE", f"{error} [{error.code}]")
        case RequestCancelledError():
            return Failure("CANCELLED", f"Request was cancelled [{error.code}]")
        case RequestError():
            return Failure("INTERNAL", f"{error} [{error.code}]")
    logger.error("A request failed on a fault in the backend", exc_info=error)
    return Failure("INTERNAL", f"The backend raised {type(error).__name__}; see the server's log [internal]")
