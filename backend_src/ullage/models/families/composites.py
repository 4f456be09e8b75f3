"""Models whose decoder is one part of several: where its config and its tensors are."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ullage.config.checkpoint import TensorNames


class Composite(Struct, frozen=True, kw_only=True):
    roots: tuple[str, ...]
    heads: tuple[str, ...] = ("lm_head",)
    others: tuple[str, ...]  # globs of the tensors that are not the decoder's
    config_key: str = "text_config"
    text_type: str | None = None  # the decoder's `model_type`, if it can have only one
    text_defaults: Mapping[str, object] = {}  # where the decoder's own would differ
    may_be_flat: bool = False  # the decoder's keys may stand at the top of config.json
    tied_by: Literal["outer", "inner", "either"] = "outer"  # whose tie_word_embeddings counts

    def place(self, names: TensorNames) -> TensorNames:
        return replace(names, roots=self.roots, heads=self.heads, unused=names.unused + self.others)


_LLAVA = Composite(
    roots=("language_model.model.", "model.language_model."),
    heads=("language_model.lm_head", "lm_head"),
    others=("*vision_tower.*", "*multi_modal_projector.*"),
)
_IDEFICS = Composite(roots=("model.text_model.",), others=("model.vision_model.*", "model.connector.*"))
_GEMMA4 = Composite(
    roots=("model.language_model.", "model.", ""),
    others=("*vision_tower.*", "*vision_embedder.*", "*embed_vision.*", "*audio_tower.*", "*embed_audio.*"),
)
_QWEN = Composite(
    roots=("model.language_model.", "model.", ""),
    others=("visual.*", "model.visual.*"),
    text_defaults={"tie_word_embeddings": False},
)
_QWEN2 = replace(_QWEN, may_be_flat=True, tied_by="either")

# By `model_type`.
COMPOSITES: Mapping[str, Composite] = {
    "gemma3": _LLAVA,
    "gemma4": replace(_GEMMA4, text_type="gemma4_text"),
    "gemma4_unified": replace(_GEMMA4, text_type="gemma4_unified_text"),
    "idefics3": _IDEFICS,
    "internvl": _LLAVA,
    "internvl_chat": Composite(
        roots=("language_model.model.",),
        heads=("language_model.lm_head", "language_model.output"),
        others=("vision_model.*", "mlp1.*"),
        config_key="llm_config",
        tied_by="inner",
    ),
    "kimi_k25": replace(_LLAVA, others=("*vision_tower.*", "*mm_projector.*")),
    # transformers writes an outer tie even beside a head of its own, so the files decide: with no head, the
    # embedding is read in its place.
    "mistral3": replace(
        _LLAVA, heads=(*_LLAVA.heads, *(f"{root}embed_tokens" for root in _LLAVA.roots)), tied_by="inner"
    ),
    "qwen2_vl": replace(_QWEN2, text_type="qwen2_vl_text"),
    "qwen2_5_vl": replace(_QWEN2, text_type="qwen2_5_vl_text"),
    "qwen3_vl": replace(_QWEN, text_type="qwen3_vl_text"),
    "qwen3_vl_moe": replace(_QWEN, text_type="qwen3_vl_moe_text"),
    "qwen3_5": replace(_QWEN, text_type="qwen3_5_text"),
    "qwen3_5_moe": replace(_QWEN, text_type="qwen3_5_moe_text"),
    "smolvlm": _IDEFICS,
}

# By the decoder's own `model_type`. A config of that type may lie beside the whole model's weights.
HOMES: Mapping[str, Composite] = {home.text_type: home for home in COMPOSITES.values() if home.text_type}
