"""What a model's generation config says about ending and sampling replies."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

logger = logging.getLogger("ullage")

# Keys that would end or constrain every reply.
_REFUSED_KEYS = (
    "stop_strings",
    "forced_eos_token_id",
    "forced_bos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "force_words_ids",
    "exponential_decay_length_penalty",
)

# Keys that only suggest a way to decode, which a request's own parameters replace, each with its neutral
# value. `max_length` is not among them: transformers writes its own default, or the context length, there.
_IGNORED_KEYS: Mapping[str, object] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "max_time": None,
    "watermarking_config": None,
}


class _SamplingDefaults(Struct, rename={"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}):
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None


def eos_token_ids(config: Mapping[str, Any], vocab_size: int) -> list[int]:
    """An id outside the vocabulary can never be generated, so it ends nothing and is left out."""
    parts = (config, config.get("text_config"), config.get("llm_config"))
    values = (part.get("eos_token_id") for part in parts if isinstance(part, Mapping))
    value: Any = next((each for each in values if each is not None), [])
    ids: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise ValueError("eos_token_id must be a token id or a list of them")
    return [token_id for token_id in ids + _stop_word_ids(config) if 0 <= token_id < vocab_size]


def _stop_word_ids(config: Mapping[str, Any]) -> list[int]:
    """First-generation Qwen's key for more tokens that end a reply."""
    try:
        return [
            token_id for (token_id,) in msgspec.convert(config.get("stop_words_ids") or [], list[tuple[int]])
        ]
    except msgspec.ValidationError:
        raise ValueError(
            "stop_words_ids must list single tokens, as in [[151643]]. Remove longer words from a local copy "
            "of the model, and send stop with requests instead"
        ) from None


def sampling_defaults(generation: Mapping[str, Any]) -> dict[str, float | int]:
    """The defaults, named as in `SamplingParams`. Raises a ValueError that names the key at fault."""
    if refused := _active_keys(generation, dict.fromkeys(_REFUSED_KEYS)):
        raise ValueError(
            f"{', '.join(refused)} would change every reply, and is not supported. Remove it from a local "
            'copy of the model, or set generation_config to "vllm", and send stop, bad_words or logit_bias '
            "with requests instead"
        )
    if ignored := _active_keys(generation, _IGNORED_KEYS):
        logger.warning("The model's generation config suggests %s, which is not applied.", ", ".join(ignored))
    try:
        given = msgspec.structs.asdict(msgspec.convert(generation, _SamplingDefaults, strict=False))
    except msgspec.ValidationError as error:
        raise ValueError(f'{error}. Correct it, or set generation_config to "vllm"') from None
    defaults = {name: value for name, value in given.items() if value is not None}
    return defaults | {"temperature": 0.0} if generation.get("do_sample") is False else defaults


def _active_keys(generation: Mapping[str, Any], neutral_values: Mapping[str, object]) -> list[str]:
    return [
        key for key, neutral in neutral_values.items() if generation.get(key) not in (None, neutral, [], {})
    ]
