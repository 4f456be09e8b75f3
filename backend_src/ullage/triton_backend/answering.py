"""One call's life on the event loop, from admission to its single ending."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ullage.messages.requests import Request, Update
from ullage.triton_backend.calls import Call, Caller, Describe, Generate, Unreadable, failure_of
from ullage.triton_backend.outputs import decoded_token_count, description_of, outputs_of

if TYPE_CHECKING:
    from ullage.serving.engine import AsyncEngine

# About 2 ms of work. More than this is formatted on a thread, so that other streams keep flowing.
_MAX_DECODED_TOKENS_ON_LOOP = 2000


async def answer(engine: AsyncEngine, call: Call, caller: Caller, before_final: Callable[[], object]) -> None:
    try:
        match call:
            case Generate():
                await _generate(engine, call, caller, before_final)
            case Describe():
                await caller.send({name: [description_of(engine)] for name in call.output_names}, final=True)
            case Unreadable():
                await caller.fail(call.failure)
    except Exception as error:  # Triton would only log it, and leave the client waiting for ever
        await caller.fail(failure_of(error))


async def _generate(
    engine: AsyncEngine, call: Generate, caller: Caller, before_final: Callable[[], object]
) -> None:
    stream = engine.generate(_with_model_defaults(engine, call))

    async def deliver(update: Update, *, first: bool) -> None:
        needs_prompt = first and (call.prepend_prompt or "prompt" in call.output_names)
        build = partial(
            outputs_of, engine, call, update, stream.prompt_text() if needs_prompt else "", first=first
        )
        quick = decoded_token_count(call, update, first=first) <= _MAX_DECODED_TOKENS_ON_LOOP
        outputs = build() if quick else await asyncio.to_thread(build)
        if update.finished:
            before_final()
        await caller.send(outputs, final=update.finished)

    try:
        caller.watch(stream)
        if call.stream:
            # While a send is awaited the engine merges this stream's deltas, so no backlog can form.
            first = True
            async for update in stream:
                await deliver(update, first=first)
                first = False
                if gap_seconds := engine.response_gap_seconds():
                    await stream.linger(gap_seconds)
        else:
            await deliver(await stream.result(), first=True)
    finally:
        stream.cancel()


def _with_model_defaults(engine: AsyncEngine, call: Generate) -> Request:
    if not call.use_generation_config:
        return call.request
    defaults = engine.checkpoint.sampling_defaults
    unset = {name: value for name, value in defaults.items() if name not in call.given_sampling_keys}
    return replace(call.request, sampling=replace(call.request.sampling, **unset))
