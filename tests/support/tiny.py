"""Tiny random-weight checkpoints, saved as transformers saves real ones."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
TINY_VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TINY_SHAPE = {
    "vocab_size": TINY_VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # wide enough that the likeliest token is rarely a near tie
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def byte_tokenizer():
    """One token per byte, so that a prompt's length in tokens is its length in UTF-8."""
    alphabet = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def save_tiny(folder, model_type="llama", **config):
    """Save a model and its tokenizer to `folder`, and return the transformers model as the oracle."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY_SHAPE | config)
    # torch's fused attention has no soft cap, and transformers then leaves it out without a word.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    unsettle(model)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def unsettle(model):
    """Move whatever starts at a value that would hide a mix-up, such as norms of one and biases of zero."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("_bias"):
            parameter += 0.2 * torch.randn_like(parameter)
        if name.endswith("A_log"):  # some heads remember a whole test's tokens, and some forget at once
            parameter.copy_(torch.linspace(-6, 2, len(parameter)))
        if name.endswith("dt_bias"):
            parameter.normal_()
        if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's clamps are reached
            parameter[:, ::5] *= 30
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)
