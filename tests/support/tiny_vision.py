"""Tiny random-weight image models, and pictures to show them."""

from io import BytesIO

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.rig import Rig
from tests.support.tiny import TINY_SHAPE, byte_tokenizer

TILE_SIZE = 32
_GRID_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IMAGE_TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<end_of_utterance>",
    "<global-img>",
    "<img>",
    "</img>",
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


def save_tiny_vision(folder, family="idefics3", **tower):
    """Save a model whose tiles are 16 tokens, and return it with its image processor and tokenizer."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _IMAGE_TOKENS})
    tokenizer.chat_template = _TEMPLATE
    text = TINY_SHAPE | {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    config = {
        "text_config": text | {"model_type": "qwen2" if family == "internvl" else "llama"},
        "vision_config": _TOWER | tower,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "tie_word_embeddings": False,
    }
    if family == "internvl":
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
        transformers.AutoConfig.for_model(family, **config)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim in (1, 3):  # vectors and embeddings that start constant would hide a mix-up
                parameter += 0.2 * torch.randn_like(parameter)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return model.eval(), processor, tokenizer


def score_on_gpu_kernels(folder, prompt, tiles):
    """For Triton's interpreter, in whose process the kernels must first be imported."""
    from ullage_kernels.gpu.kernels import GpuKernels

    (reply,) = Rig(folder, GpuKernels, dtype="float32").generate(
        [prompt], tiles=tiles, prompt_logprobs=0, max_tokens=1
    )
    return [score.logprob for score in reply.prompt_scores]


def noise(seed, width=60, height=44):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(image, format="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
