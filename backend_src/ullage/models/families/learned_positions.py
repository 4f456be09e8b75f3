"""GPT-2 and OPT: a table of positions, LayerNorm, biases and a plain MLP."""

from ullage.config.checkpoint import AttentionSpec, DecoderSpec, TensorNames
from ullage.models.families.base import (
    ActivationName,
    Count,
    Family,
    LayerCount,
    Positive,
    activation_of,
    checked_head_size,
)


class GPT2(Family, frozen=True, kw_only=True):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: LayerCount = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True
    eos_token_id: int | tuple[int, ...] | None = 50256

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        self.require(add_cross_attention=False)
        head_size = checked_head_size(self.n_embd // self.n_head)
        scale = head_size**-0.5 if self.scale_attn_weights else 1.0
        depths = range(1, self.n_layer + 1) if self.scale_attn_by_inverse_layer_idx else [1]
        return DecoderSpec(
            layer_count=self.n_layer,
            hidden_size=self.n_embd,
            head_count=self.n_head,
            kv_head_count=self.n_head,
            head_size=head_size,
            mlp_size=self.n_inner or 4 * self.n_embd,
            vocab_size=self.vocab_size,
            max_positions=self.n_positions,
            attention=tuple(AttentionSpec(scale=scale / depth, rope=None) for depth in depths),
            activation=activation_of(self.activation_function),
            gated_mlp=False,
            norm="layer",
            norm_epsilon=self.layer_norm_epsilon,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            first_position_row=0,
            tied_head=self.tie_word_embeddings,
            names=TensorNames(
                roots=("transformer.", ""),
                unused=("*.attn.bias", "*.attn.masked_bias"),  # causal masks
                transposed=True,
                embedding="wte",
                positions="wpe",
                final_norm="ln_f",
                layers="h",
                attention_norm="ln_1",
                qkv=("attn.c_attn",),
                attention_output="attn.c_proj",
                mlp_norm="ln_2",
                mlp_input=("mlp.c_fc",),
                mlp_output="mlp.c_proj",
            ),
        )


class OPT(Family, frozen=True, kw_only=True):
    vocab_size: Count = 50272
    hidden_size: Count = 768
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Count = 12
    ffn_dim: Count = 3072
    max_position_embeddings: Count = 2048
    activation_function: ActivationName = "relu"
    enable_bias: bool = True
    do_layer_norm_before: bool = True
    _remove_final_layer_norm: bool = False
    layer_norm_elementwise_affine: bool = True
    word_embed_proj_dim: Count | None = None
    tie_word_embeddings: bool = True
    eos_token_id: int | tuple[int, ...] | None = 2

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        self.require(
            do_layer_norm_before=True, _remove_final_layer_norm=False, layer_norm_elementwise_affine=True
        )
        if self.word_embed_proj_dim is not None:
            self.require(word_embed_proj_dim=self.hidden_size)
        return DecoderSpec(
            layer_count=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            head_count=self.num_attention_heads,
            kv_head_count=self.num_attention_heads,
            head_size=checked_head_size(self.hidden_size // self.num_attention_heads),
            mlp_size=self.ffn_dim,
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            attention=(AttentionSpec(rope=None),),
            activation=activation_of(self.activation_function),
            gated_mlp=False,
            norm="layer",
            norm_epsilon=1e-5,
            qkv_bias=self.enable_bias,
            output_bias=self.enable_bias,
            mlp_bias=self.enable_bias,
            first_position_row=2,
            tied_head=self.tie_word_embeddings,
            names=TensorNames(
                roots=("model.decoder.", "decoder."),
                unused=("*decoder.version",),  # left by the conversion from fairseq
                final_norm="final_layer_norm",
                attention_norm="self_attn_layer_norm",
                attention_output="self_attn.out_proj",
                mlp_norm="final_layer_norm",
                mlp_input=("fc1",),
                mlp_output="fc2",
            ),
        )
