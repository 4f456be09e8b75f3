"""How near a hybrid of Gated DeltaNet and attention comes to the ceilings, and what a second turn costs."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.bare_engine import BareEngine
from benchmarks.cpu_ceilings import Ceilings, measure_ceilings, report_share
from benchmarks.gpu_models import Config, random_prompts, write_model
from benchmarks.operation_counts import active_weight_bytes, prefill_flops
from benchmarks.workloads import MAX_CONTEXT, WORKLOADS
from ullage.config.settings import Settings

_DECODE_TARGET, _PREFILL_TARGET, _RECOMPUTED_LIMIT = 0.7, 0.55, 512
_STREAM, _PROMPT = WORKLOADS["A"].shape, WORKLOADS["C"].shape
_CHAT_TOKENS, _REPLY_TOKENS, _QUESTION_TOKENS = 4000, 128, 32
_THOUGHT_OPENING_TOKENS = 4  # the end of a prompt that a template drops along with the reply's thought

_QWEN3_5_08B: Config = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "layer_types": 6 * (3 * ["linear_attention"] + ["full_attention"]),
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "dtype": "bfloat16",
}


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hybrid", description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    return parser.parse_args()


def _random_tokens(lengths: list[int], seed: int) -> list[list[int]]:
    return [list(tokens) for tokens in random_prompts(lengths, _QWEN3_5_08B["vocab_size"], seed)]


def _report_speeds(engine: BareEngine, round_count: int, thread_count: int) -> list[bool]:
    """Every prompt is new, so the prefix cache saves states and has no hit."""
    before, decode_rates, prefill_rates = measure_ceilings(thread_count), [], []
    for seed in range(1, round_count + 1):
        short, long = _random_tokens([_STREAM.input_tokens, _PROMPT.input_tokens], seed)
        (stream,) = engine.run([short], _STREAM.output_tokens)
        decode_rates.append(stream.decode_tokens_per_second)
        (prefill,) = engine.run([long], 1)
        assert prefill.cached_token_count == 0
        prefill_rates.append(len(long) / prefill.first_token_seconds)
    bandwidth, flop_rate, _ = Ceilings(*map(max, before, measure_ceilings(thread_count)))

    token_bytes = active_weight_bytes(_QWEN3_5_08B)
    token_flops = prefill_flops(_QWEN3_5_08B, _PROMPT.input_tokens) / _PROMPT.input_tokens
    return [
        report_share("One stream", decode_rates, token_bytes, bandwidth, "GB/s", _DECODE_TARGET),
        report_share("A long prompt", prefill_rates, token_flops, flop_rate, "GFLOP/s", _PREFILL_TARGET),
    ]


def _report_second_turns(engine: BareEngine) -> list[bool]:
    lengths = [_CHAT_TOKENS - _REPLY_TOKENS, _THOUGHT_OPENING_TOKENS + _REPLY_TOKENS, _QUESTION_TOKENS]
    prompt, rewritten, question = _random_tokens(lengths, seed=0)
    (first,) = engine.run([prompt], _REPLY_TOKENS)
    chats = {"rewritten": prompt[:-_THOUGHT_OPENING_TOKENS] + rewritten, "kept": prompt + first.tokens}
    met = []
    for title, chat in chats.items():
        (second,) = engine.run([chat + question], 1)
        recomputed = len(chat) - second.cached_token_count
        print(
            f"A second turn, with the reply {title}: recomputes {recomputed} of {len(chat):,} tokens "
            f"(target under {_RECOMPUTED_LIMIT}). Its first token took {second.first_token_seconds:.2f} s, "
            f"and the first turn's {first.first_token_seconds:.2f} s"
        )
        met.append(recomputed < _RECOMPUTED_LIMIT)
    return met


def main() -> None:
    flags = _parse_flags()
    with tempfile.TemporaryDirectory() as folder:
        engine = BareEngine(
            Settings(
                model=str(write_model(Path(folder), _QWEN3_5_08B)),
                load_format="dummy",
                device="cpu",
                cpu_threads=flags.threads,
                max_model_len=MAX_CONTEXT,
            )
        )
    print(f"Qwen3.5-0.8B's shape, {flags.threads} threads")
    if not all(_report_speeds(engine, flags.rounds, flags.threads) + _report_second_turns(engine)):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
