"""The one gate. Whatever passes it fits the plan and can finish alone in an empty pool."""

import secrets
from dataclasses import dataclass
from hashlib import sha256
from math import inf

from msgspec import msgpack
from msgspec.structs import replace

from ullage.config.limits import MIB, Limits
from ullage.execution.grammars import Grammars
from ullage.messages.errors import ContextLengthError, InvalidRequestError
from ullage.messages.plan import format_bytes
from ullage.messages.requests import Chat, Request, SamplingParams
from ullage.serving.chat import render_chat
from ullage.serving.structured import compile_grammar
from ullage.serving.validation import check_ids, check_range, check_sampling, check_unicode
from ullage.serving.vocabulary import Vocabulary

_PROMPT_BYTES_PER_TOKEN = 32  # real text averages about 4
_LEAST_PROMPT_BYTES = 64 * 1024
_MOST_PROMPT_BYTES = 16 * MIB
_LOWEST_TEMPERATURE = 1e-5  # below this, dividing by it overflows and the outcome is greedy anyway
_LONGEST_TIMEOUT_SECONDS = 7 * 86_400

# What a request costs in host memory, as Python objects in the stub and the engine.
_BYTES_PER_ID = 48
_BYTES_PER_REPLY_TOKEN = 16
_BYTES_PER_LOGPROB = 128
_BYTES_PER_GRAMMAR = MIB // 2


@dataclass(frozen=True, kw_only=True)
class Admitted:
    prompt: list[int]
    prompt_text: str | None  # None when the prompt came as ids
    sampling: SamplingParams  # as the engine is to apply it
    seed: int
    max_length: int
    stop_ids: frozenset[int]
    bad_sequences: tuple[tuple[int, ...], ...]
    grammar: str | None
    fingerprint: bytes  # equal for identical requests
    held_bytes: int  # the most that it and its reply can come to


class Admission:
    def __init__(self, limits: Limits, vocabulary: Vocabulary, grammars: Grammars) -> None:
        self._limits = limits
        self._vocabulary = vocabulary
        self._grammars = grammars

    def screen(self, request: Request) -> int:
        """The checks that need no tokenizer. Return the bytes that the request holds until `admit`."""
        limits = self._limits
        check_sampling(request.sampling, limits)
        check_range("timeout_seconds", request.timeout_seconds, 0.001, _LONGEST_TIMEOUT_SECONDS)
        if request.images:
            raise InvalidRequestError("This model takes no images. Leave `image` out.")
        if isinstance(request.prompt, tuple):
            self._check_length(len(request.prompt))
            return _BYTES_PER_ID * len(request.prompt)
        return self._checked_size(request.prompt)

    def admit(self, request: Request) -> Admitted:
        """Tokenise, and check the rest. This may take a while, and is safe on any thread."""
        vocabulary, sampling = self._vocabulary, request.sampling
        prompt, text = self._tokenize(request.prompt)
        self._check_length(len(prompt))
        check_ids("the prompt", prompt, self._limits, len(prompt))
        max_length = min(
            self._limits.max_model_len, len(prompt) + (sampling.max_tokens or self._limits.max_model_len)
        )
        held_bytes = self._checked_footprint(sampling, len(prompt), max_length - len(prompt))

        structure = sampling.structured_outputs
        ends_at_eos = structure or not sampling.ignore_eos  # a finished grammar allows nothing else
        spellings = {spelling for word in sampling.bad_words for spelling in (word, " " + word.lstrip())}
        bad_sequences = (tuple(vocabulary.encode(word, add_special_tokens=False)) for word in spellings)
        return Admitted(
            prompt=prompt,
            prompt_text=text,
            sampling=replace(
                sampling,
                temperature=sampling.temperature if sampling.temperature >= _LOWEST_TEMPERATURE else 0.0,
                logit_bias=sampling.logit_bias | dict.fromkeys(vocabulary.gaps, -inf),
                structured_outputs=None,
            ),
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
            max_length=max_length,
            stop_ids=frozenset(sampling.stop_token_ids + (vocabulary.eos_token_ids if ends_at_eos else ())),
            bad_sequences=tuple(filter(None, bad_sequences)),
            grammar=compile_grammar(structure, self._grammars) if structure else None,
            fingerprint=sha256(msgpack.encode((prompt, sampling))).digest(),
            held_bytes=held_bytes + len(text or ""),
        )

    def _tokenize(self, prompt: str | Chat | tuple[int, ...]) -> tuple[list[int], str | None]:
        if isinstance(prompt, tuple):
            return list(prompt), None
        if isinstance(prompt, str):
            return self._vocabulary.encode(prompt, add_special_tokens=True), prompt
        text = render_chat(prompt, self._vocabulary)  # the template writes its own BOS
        self._checked_size(text)
        return self._vocabulary.encode(text, add_special_tokens=False), self._vocabulary.restore(text)

    def _checked_size(self, prompt: str | Chat) -> int:
        context = self._limits.max_model_len
        most = min(max(_PROMPT_BYTES_PER_TOKEN * context, _LEAST_PROMPT_BYTES), _MOST_PROMPT_BYTES)
        if isinstance(prompt, Chat):
            try:
                size = len(msgpack.encode(prompt))
            except (UnicodeEncodeError, OverflowError, TypeError, RecursionError) as error:
                raise InvalidRequestError(
                    f"messages must be plain JSON values and valid Unicode: {error}"
                ) from None
        elif (size := len(prompt)) <= most:
            check_unicode("the prompt", [prompt])
            size = len(prompt.encode())
        if size > most:
            raise ContextLengthError(
                f"The prompt is {size} bytes or more, but with a max_model_len of {context} tokens it may be "
                f"at most {most} bytes. Shorten it."
            )
        return size

    def _check_length(self, token_count: int) -> None:
        context = self._limits.max_model_len
        if token_count == 0:
            raise InvalidRequestError("The prompt has 0 tokens, but needs at least 1. Send some text.")
        if token_count >= context:
            raise ContextLengthError(
                f"The prompt has {token_count} tokens, but max_model_len is {context}, which must leave room "
                f"for a reply. Shorten it to {context - 1} tokens or fewer."
            )

    def _checked_footprint(self, sampling: SamplingParams, prompt_count: int, reply_count: int) -> int:
        def logprob_bytes(top_count: int | None) -> int:
            return 0 if top_count is None else (top_count + 1) * _BYTES_PER_LOGPROB

        id_count = prompt_count + len(sampling.allowed_token_ids or ())
        per_sample = id_count * _BYTES_PER_ID + reply_count * (
            _BYTES_PER_REPLY_TOKEN + logprob_bytes(sampling.logprobs)
        )
        per_sample += _BYTES_PER_GRAMMAR if sampling.structured_outputs else 0
        total = (
            sampling.n * per_sample
            + id_count * _BYTES_PER_ID
            + prompt_count * logprob_bytes(sampling.prompt_logprobs)
        )
        if total > (most := self._limits.max_queued_bytes // 2):
            raise InvalidRequestError(
                f"This request and its reply could take {format_bytes(total)}, but one request may take "
                f"{format_bytes(most)} (half of max_queued_bytes). "
                "Lower n, max_tokens, logprobs or prompt_logprobs."
            )
        return total
