"""Where each family's checkpoints keep the image encoder's modules, less any final `.weight` or `.bias`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ullage.config.vision import VisionFamily


@dataclass(frozen=True, kw_only=True)
class VisionNames:
    tower: str
    connector: str

    # Below the tower.
    patch_embedding: str
    positions: str = ""  # a whole name
    class_embedding: str = ""  # a whole name
    layers: str
    patch_norm: str = ""

    # Below a layer.
    attention_norm: str = "norm1"
    qkv: tuple[str, ...] = ("attn.qkv",)  # or three
    query_key_norms: tuple[str, ...] = ("attn.q_norm", "attn.k_norm")
    attention_output: str = "attn.proj"
    mlp_norm: str = "norm2"
    mlp_inputs: tuple[str, ...] = ("mlp.fc1",)
    mlp_output: str = "mlp.fc2"
    scales: tuple[str, ...] = ("ls1", "ls2")  # whole names

    # Below the connector, or below one of DeepStack's.
    merged_norm: str = ""
    merger: tuple[str, ...]


DEEPSTACK_CONNECTORS = "deepstack_merger_list"

_SIGLIP = VisionNames(
    tower="vision_model.",
    connector="connector.",
    patch_embedding="embeddings.patch_embedding",
    positions="embeddings.position_embedding.weight",
    layers="encoder.layers",
    patch_norm="post_layernorm",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    merger=("modality_projection.proj",),
)
_QWEN2 = VisionNames(
    tower="visual.",
    connector="visual.merger.",
    patch_embedding="patch_embed.proj",
    layers="blocks",
    patch_norm="merger.ln_q",
    merger=("mlp.0", "mlp.2"),
)

NAMES: Mapping[VisionFamily, VisionNames] = {
    "idefics3": _SIGLIP,
    "smolvlm": _SIGLIP,
    "internvl": VisionNames(
        tower="vision_tower.",
        connector="multi_modal_projector.",
        patch_embedding="embeddings.patch_embeddings.projection",
        positions="embeddings.position_embeddings",
        class_embedding="embeddings.cls_token",
        layers="encoder.layer",
        patch_norm="layernorm",
        attention_norm="layernorm_before",
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        query_key_norms=("attention.q_norm", "attention.k_norm"),
        attention_output="attention.projection_layer",
        mlp_norm="layernorm_after",
        scales=("lambda_1", "lambda_2"),
        merged_norm="layer_norm",
        merger=("linear_1", "linear_2"),
    ),
    "internvl_chat": VisionNames(
        tower="vision_model.",
        connector="mlp1.",
        patch_embedding="embeddings.patch_embedding",
        positions="embeddings.position_embedding",
        class_embedding="embeddings.class_embedding",
        layers="encoder.layers",
        merged_norm="0",
        merger=("1", "3"),
    ),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": replace(_QWEN2, mlp_inputs=("mlp.gate_proj", "mlp.up_proj"), mlp_output="mlp.down_proj"),
    "qwen3_vl": replace(
        _QWEN2,
        positions="pos_embed.weight",
        patch_norm="merger.norm",
        mlp_inputs=("mlp.linear_fc1",),
        mlp_output="mlp.linear_fc2",
        merged_norm="norm",
        merger=("linear_fc1", "linear_fc2"),
    ),
}
