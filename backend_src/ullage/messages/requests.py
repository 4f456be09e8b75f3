"""What a caller asks of the async engine, and what comes back."""

from typing import Any, Literal

from msgspec import Struct, field

FinishReason = Literal["stop", "length"]


class StructuredOutput(Struct, frozen=True):
    """`source` is a JSON schema, a regex, a JSON list of strings, or a Lark or GBNF grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str


class SamplingParams(Struct, frozen=True, kw_only=True):
    """vLLM's names and defaults. Values are checked at admission, against the limits then in force."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    bad_words: tuple[str, ...] = ()
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None
    structured_outputs: StructuredOutput | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


class Chat(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A conversation for the model's chat template. A content part `{"type": "image"}` places an image."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class Request(Struct, frozen=True):
    prompt: str | Chat | tuple[int, ...]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    images: tuple[bytes, ...] = ()  # image files
    timeout_seconds: float | None = None


class TokenScore(Struct, frozen=True, array_like=True, gc=False):
    """A token's place in the model's raw distribution, and the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class SampleUpdate(Struct, frozen=True):
    """What one of a request's `n` samples has added since the previous update."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenScore] | None  # one per token, if `logprobs` was set
    cumulative_logprob: float
    finish_reason: FinishReason | None  # repeated in every later update


class Update(Struct, frozen=True):
    """Everything new since the reader last looked: a slow reader gets fewer, larger updates."""

    samples: list[SampleUpdate]
    prompt_token_ids: list[int]
    cached_token_count: int
    prompt_logprobs: list[TokenScore] | None  # in the first update only; for every token but the first
    finished: bool
