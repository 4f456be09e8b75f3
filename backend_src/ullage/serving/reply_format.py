"""Finds how a model marks its thoughts and calls, from its own files and the settings."""

from msgspec.structs import replace

from ullage.serving.admission.chat_template import chat_template
from ullage.serving.model_files import ModelFiles
from ullage_protocol.replies.call_formats import find_call_format, native_call_format
from ullage_protocol.replies.reply_format import ReplyFormat
from ullage_protocol.replies.thought_formats import THOUGHT_FORMATS, find_thought_format

# These were served before thoughts were split, so programs read their thoughts in `content`. Never add one.
_THOUGHTS_IN_CONTENT = frozenset(
    """
    gemma2 gemma3 gemma3_text glm4_moe gpt2 granite granitemoe idefics3 internvl llama minimax_m2 mistral
    mixtral olmo3 opt phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 smolvlm
    """.split()  # noqa: SIM905
)


def find_reply_format(model: ModelFiles) -> ReplyFormat:
    settings, tokenizer = model.start.settings, model.tokenizer
    model_type = model.start.checkpoint.model_type
    splits = settings.reasoning_parser is not None or model_type not in _THOUGHTS_IN_CONTENT
    template, added_tokens = chat_template(tokenizer) or "", tokenizer.pretrained.get_added_vocab()
    thoughts = find_thought_format(settings.reasoning_parser or "auto", template, added_tokens)
    found = ReplyFormat(
        thoughts=thoughts,
        splits_thoughts=splits and thoughts is not None,
        calls=find_call_format(settings.tool_call_parser, template),
        is_asked_for_hermes=native_call_format(template) is None,
    )
    markup = " ".join([*found.call_format.texts, *(THOUGHT_FORMATS[thoughts].tags if thoughts else ())])
    special_tokens = {text: token for token, text in tokenizer.special_spellings.items() if text in markup}
    return replace(found, special_tokens=special_tokens)
