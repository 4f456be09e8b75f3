"""Small vocabularies, in the files that their models' publishers use. Each writer replaces a folder's
tokenizer, and returns an oracle for it."""

import json
from base64 import b64encode
from collections import Counter
from functools import cache
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import sentencepiece

LICENSE_LINES = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
SAMPLE = (
    "I'LL say it's 12345 or 6.78 camelCase HTTPServer 你好world，世界abc caf\u00e9  \n\n\t a/b//\n  end  "
)
CHATML = (
    "{{ bos_token }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_PATTERN = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_VOCAB_SIZE = 576  # as in the published models, more rows than the tokenizer has ids
INTERNLM2_PIECE_COUNT = 500
_INTERNLM2_MARKS = ["<|action_end|>", "<|action_start|>", "<|im_end|>", "<|im_start|>"]


@cache
def ranks():
    """All of `SAMPLE` merges into one token, so a pattern that splits it wrongly gives other ids."""
    tokens, text = [bytes([byte]) for byte in range(256)], [bytes([byte]) for byte in SAMPLE.encode()]
    while len(text) > 1:
        pair = min(Counter(pairwise(text)), key=lambda pair: len(b"".join(pair)))
        place = list(pairwise(text)).index(pair)
        text[place : place + 2] = [b"".join(pair)]
        tokens.append(text[place])
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


def write_qwen_tiktoken(folder):
    _start(folder, _own_class("QWenTokenizer") | {"model_max_length": 8192})
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205))]
    return _write_ranks(folder / "qwen.tiktoken", QWEN_PATTERN, dict(enumerate(specials, len(ranks()))))


def write_kimi(folder):
    """Its named tokens have gaps between them, and the marks of a call are not special."""
    named = {
        0: "[BOS]",
        1: "[EOS]",
        2: "<|im_end|>",
        4: "<|im_start|>",
        11: "<|tool_call_begin|>",
        255: "[PAD]",
    }
    named = {len(ranks()) + place: name for place, name in named.items()}
    added = {index: _added(name, special="tool" not in name) for index, name in named.items()}
    settings = {
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    _start(folder, _own_class("TikTokenTokenizer") | settings)
    (folder / "chat_template.jinja").write_text(CHATML)
    reserved = {index: f"<|reserved_token_{index}|>" for index in range(len(ranks()), len(ranks()) + 256)}
    return _write_ranks(folder / "tiktoken.model", KIMI_PATTERN, reserved | named)


def write_tekken(folder, version):
    """The oracle is mistral_common's tokenizer for conversations."""
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    _start(folder, None)
    config = {
        "pattern": QWEN_PATTERN.replace(r"\p{N}|", r"\p{N}{1,2}|"),
        "num_vocab_tokens": len(ranks()),
        "default_vocab_size": 40 + len(ranks()) - 30,  # the last ranks are not the model's
        "default_num_special_tokens": 40,
        "version": f"v{version}",
    }
    vocabulary = [
        {"rank": rank, "token_bytes": b64encode(token).decode(), "token_str": None}
        for token, rank in ranks().items()
    ]
    file = {"config": config, "vocab": vocabulary}
    if version > 7:
        names = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        file["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate([*names, "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"])
        ]
    (folder / "tekken.json").write_text(json.dumps(file))
    return MistralTokenizer.from_file(folder / "tekken.json")


def write_internlm2(folder, appended=()):
    """Added tokens take the ids of unused pieces, and those that are `appended` follow the last piece."""
    unused, model = [f"[UNUSED_TOKEN_{n}]" for n in range(len(_INTERNLM2_MARKS))], BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LICENSE_LINES),
        model_writer=model,
        vocab_size=INTERNLM2_PIECE_COUNT,
        model_type="bpe",
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=unused,
        num_threads=1,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    named = dict(enumerate(["<unk>", "<s>", "</s>"])) | dict(enumerate(appended, INTERNLM2_PIECE_COUNT))
    named |= dict(zip(oracle.piece_to_id(unused), _INTERNLM2_MARKS, strict=True))
    settings = {
        "added_tokens_decoder": {index: _added(name) for index, name in sorted(named.items())},
        "additional_special_tokens": [*_INTERNLM2_MARKS, *appended],
        "chat_template": CHATML,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "unk_token": "<unk>",
    }
    _start(folder, _own_class("InternLM2Tokenizer") | settings)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return oracle


def _start(folder, settings):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "tokenization.py").write_text("raise SystemExit('the code of a model was run')")


def _own_class(name):
    return {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"tokenization.{name}", None]}}


def _added(content, special=True):
    return {"content": content, "normalized": False, "special": special}


def _write_ranks(path, pattern, specials):
    import tiktoken

    path.write_text("".join(f"{b64encode(token).decode()} {rank}\n" for token, rank in ranks().items()))
    by_name = {name: index for index, name in specials.items()}
    return tiktoken.Encoding(path.name, pat_str=pattern, mergeable_ranks=ranks(), special_tokens=by_name)
