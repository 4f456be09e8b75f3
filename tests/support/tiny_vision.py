"""Tiny random-weight image models, and pictures to show them."""

import json
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.families import DELTA_NET, QWEN2_MOE
from tests.support.original_layouts import as_internlm2, internlm2_config
from tests.support.rig import Rig
from tests.support.tiny import CHAT_TEMPLATE, TINY_SHAPE, byte_tokenizer, unsettle
from ullage.config import encoder_limits

TILE_SIZE = 32
_GRID_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IMAGE_TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<end_of_utterance>",
    "<global-img>",
    "<img>",
    "</img>",
    "<video>",
    *_GRID_TOKENS,
]
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}<s>assistant\n"
)
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": TILE_SIZE,
    "patch_size": 4,
    "initializer_range": 0.1,
}


_QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_QWEN3_TOWER = _QWEN_TOWER | {
    "hidden_size": 48,
    "intermediate_size": 76,
    "out_hidden_size": 64,
    "num_position_embeddings": 49,
}
_DEEPSTACK_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": [1, 0]}


def _rope(*sections, **more):
    # A low theta, so that even the slowest pairs turn enough to tell a row from a column.
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": sections} | more}


_QWEN3_TEXT = {"head_dim": 16} | _rope(4, 2, 2)
_QWEN35_TEXT = DELTA_NET | {"head_dim": 32} | _rope(3, 3, 2, partial_rotary_factor=0.5)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# By `model_type`: the decoder and the tower.
QWEN_FAMILIES = {
    "qwen2_vl": (_rope(2, 3, 3), _QWEN_TOWER | {"embed_dim": 48, "mlp_ratio": 2, "hidden_size": 64}),
    "qwen2_5_vl": (
        _rope(2, 3, 3),
        _QWEN_TOWER
        | {"hidden_size": 48, "intermediate_size": 76, "out_hidden_size": 64}
        | {"window_size": 24, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": (_QWEN3_TEXT, _DEEPSTACK_TOWER),
    "qwen3_vl_moe": (_QWEN3_TEXT | _EXPERTS, _DEEPSTACK_TOWER),
    "qwen3_5": (_QWEN35_TEXT, _QWEN3_TOWER),
    "qwen3_5_moe": (_QWEN35_TEXT | QWEN2_MOE, _QWEN3_TOWER),
}
_ORIGINAL_INTERNVL_NAMES = {
    "vision_tower.": "vision_model.",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "encoder.layer.": "encoder.layers.",
    "attention.projection_layer": "attn.proj",
    "attention.q_proj": "attn.qkv",
    "attention.": "attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


@dataclass
class TinyVision:
    """A saved checkpoint, and transformers as its oracle."""

    folder: Path
    model: torch.nn.Module
    processor: object
    tokenizer: object
    placeholder: str = "<image>"

    def request(self, rig, text, pictures):
        """The prompt and the tiles that admission would make. `text` has `<image>` for each picture."""
        prompt = self.tokenizer.encode(text.replace("<image>", self.placeholder))
        return rig.images.expand(prompt, [file_of(picture) for picture in pictures], rig.limits.encoder)

    def inputs(self, ids, pictures):
        """transformers refuses ids that have more or fewer placeholders than it has features."""
        ids, config = torch.tensor([ids]), self.model.config
        if config.model_type in QWEN_FAMILIES:
            kinds = (ids == config.image_token_id).int()
            return {
                "input_ids": ids,
                "mm_token_type_ids": kinds,
                **self.processor(pictures, return_tensors="pt"),
            }
        options = {"crop_to_patches": True} if config.model_type == "internvl" else {}
        made = self.processor(pictures if options else [pictures], return_tensors="pt", **options)
        return {"input_ids": ids, "pixel_values": made["pixel_values"]}

    @torch.no_grad()
    def logprobs(self, ids, pictures):
        """Of each token but the first."""
        logprobs = self.model(**self.inputs(ids, pictures), use_cache=False).logits[0].log_softmax(-1)
        return logprobs[torch.arange(len(ids) - 1), ids[1:]].tolist()


def save_tiny_vision(folder, family="idefics3", *, outer=None, text=None, **tower):
    """A square tile is 16 tokens. A whole picture has from 4 to 256, each of 8 by 8 pixels."""
    placeholder = "<IMG_CONTEXT>" if family == "internvl" else "<image>"
    tokenizer = byte_tokenizer()
    tokens = [token.replace("<image>", placeholder) for token in _IMAGE_TOKENS]
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    tokenizer.chat_template = _TEMPLATE.replace("<image>", placeholder)
    own_text, own_tower = QWEN_FAMILIES.get(family) or (
        {"model_type": "qwen2" if family == "internvl" else "llama"},
        _TOWER,
    )
    shape = TINY_SHAPE | {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    config = {
        "text_config": shape | own_text | (text or {}),
        "vision_config": own_tower | tower,
        "image_token_id": tokenizer.convert_tokens_to_ids(placeholder),
        "tie_word_embeddings": False,
    }
    if family in QWEN_FAMILIES:
        config["video_token_id"] = tokenizer.convert_tokens_to_ids("<video>")
        processor = transformers.Qwen2VLImageProcessorPil(
            patch_size=4, min_pixels=4 * 64, max_pixels=256 * 64
        )
    elif family == "internvl":
        processor = transformers.GotOcr2ImageProcessorPil(
            size={"height": TILE_SIZE, "width": TILE_SIZE}, max_patches=4
        )
    else:
        kind = (
            transformers.SmolVLMImageProcessorPil
            if family == "smolvlm"
            else transformers.Idefics3ImageProcessorPil
        )
        processor = kind(size={"longest_edge": 2 * TILE_SIZE}, max_image_size={"longest_edge": TILE_SIZE})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(family, **config | (outer or {}))
    )
    unsettle(model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("cls_token", "position_embeddings")):  # which start at zero
                parameter += 0.2 * torch.randn_like(parameter)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return TinyVision(Path(folder), model.eval(), processor, tokenizer, placeholder)


def save_original_internvl(folder, decoder="internlm2", *, keys=None, **tower):
    """As OpenGVLab publishes it, with `keys` in its config. The oracle is its twin as `internvl`."""
    keys, text_type = keys or {}, "llama" if decoder == "internlm2" else decoder
    twin = save_tiny_vision(
        folder,
        "internvl",
        outer={"vision_feature_layer": keys.get("select_layer", -1)},
        text={"model_type": text_type, "head_dim": 16},
        **{"attention_bias": True} | tower,
    )
    text, vision = twin.model.config.text_config, twin.model.config.vision_config
    stored = load_file(folder / "model.safetensors")
    tensors = {name: stored.pop(name) for name in list(stored) if name.startswith("language_model.")}
    if decoder == "internlm2":
        tensors = as_internlm2(tensors, text.num_key_value_heads)
    for name, tensor in stored.items():
        if "q_proj" in name:
            tensor = torch.cat([stored[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if "k_proj" not in name and "v_proj" not in name:
            for old, new in _ORIGINAL_INTERNVL_NAMES.items():
                name = name.replace(old, new)
            tensors[name] = tensor
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")

    config = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoModel": "modeling_internvl_chat.InternVLChatModel"},
        "llm_config": internlm2_config(text) if decoder == "internlm2" else text.to_dict(),
        "vision_config": _TOWER
        | {key: getattr(vision, key) for key in ("hidden_size", "norm_type")}
        | {
            "model_type": "intern_vit_6b",
            "qkv_bias": vision.attention_bias,
            "qk_normalization": vision.use_qk_norm,
        },
        "force_image_size": TILE_SIZE,
        "dynamic_image_size": True,
        "max_dynamic_patch": 4,
        "use_thumbnail": True,
        "ps_version": "v2",
    }
    (folder / "config.json").write_text(json.dumps(config | keys))
    crop = {
        "feature_extractor_type": "CLIPFeatureExtractor",
        "do_center_crop": True,
        "crop_size": 448,
        "size": 448,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(crop))
    twin.tokenizer.chat_template = CHAT_TEMPLATE  # which takes a message's content only as a string
    twin.tokenizer.save_pretrained(folder)
    twin.processor.image_mean, twin.processor.image_std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return twin


def in_small_parts(monkeypatch):
    """Give tiny encoders many bands, and many steps for a tile, as real ones have."""
    small = encoder_limits._CPU._replace(band_patches=40, step_multiply_adds=2**21)
    monkeypatch.setattr(encoder_limits, "_CPU", small)


def score_on_gpu_kernels(folder, prompt, tiles):
    """For Triton's interpreter, in whose process the kernels must first be imported."""
    from ullage_kernels.gpu.kernels import GpuKernels

    with pytest.MonkeyPatch.context() as monkeypatch:
        in_small_parts(monkeypatch)
        rig = Rig(folder, GpuKernels, dtype="float32", max_num_batched_tokens=16)
    (reply,) = rig.generate([prompt], tiles=tiles, prompt_logprobs=0, logprobs=0, max_tokens=3)
    return reply.tokens, [score.logprob for score in reply.prompt_scores + reply.scores]


def noise(seed, width=60, height=44):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(image, format="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
