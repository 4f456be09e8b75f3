"""The tokenizer of a GGUF file against the one that the file was made from."""

import io

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoTokenizer, Qwen2Tokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.gguf_files import tiny_model, tokenizer_keys, write_gguf
from tests.support.server import SMOLLM
from tests.support.tiny import byte_tokenizer
from tests.support.vocabularies import CHATML, LICENSE_LINES, QWEN_PATTERN, SAMPLE, ranks
from ullage.config.settings import Settings
from ullage.messages.errors import LoadError
from ullage.serving.model_files import read_model
from ullage.serving.reply_format import find_reply_format

TEXTS = [
    SAMPLE,
    "cafe\u0301 😀",
    " a  1  22\n\n3",
    "<|im_start|>a<think>\n<｜User｜> b<|im_end|></s>",
    "zebra",
]


def read(tmp_path, keys, vocab_size, **settings):
    model = tiny_model(vocab_size=vocab_size, hidden_size=32, head_dim=16, num_hidden_layers=1)
    path = write_gguf(tmp_path / "tiny.gguf", model, keys=keys)
    return read_model(Settings(model=str(path), **settings), 0)


def vocabulary():
    """In which all of `SAMPLE` merges, and `zebra` is a token that no merge leads to."""
    alphabet = bytes_to_unicode()
    words = ["".join(map(alphabet.get, token)) for token in (*ranks(), b"zebra", b"</s>")]
    ids = {word: token for token, word in enumerate(words)}
    pairs = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    return ids, [pair for pair in pairs if all(map(ids.__contains__, pair))]


def assert_same(tokenizer, original):
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == original.encode(text), text
        assert tokenizer.decode(ids) == original.decode(ids), text


def test_qwens_has_its_normaliser_its_added_tokens_and_no_padding(tmp_path):
    original = Qwen2Tokenizer(*vocabulary(), chat_template=CHATML)
    original.add_tokens(["<|im_start|>", "<|im_end|>", "<｜User｜>"], special_tokens=True)
    original.add_tokens([AddedToken("<think>", normalized=False)])
    original.eos_token = "<|im_end|>"
    size = len(original) + 9
    keys = tokenizer_keys(original, "qwen2", size) | {"tokenizer.ggml.bos_token_id": 11}
    tokenizer = read(tmp_path, keys, size).tokenizer

    assert_same(tokenizer, original)
    assert (tokenizer.size, tokenizer.pretrained.chat_template) == (len(original), CHATML)
    assert list(map(tokenizer.token_text, tokenizer.eos_token_ids)) == ["<|im_end|>", "<|endoftext|>"]
    assert tokenizer.control_spellings == {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<｜User｜>"}
    escaped = tokenizer.encode(tokenizer.escape_special_tokens(TEXTS[3]), add_special_tokens=False)
    assert not tokenizer.special_ids.intersection(escaped) and tokenizer.decode(escaped) == TEXTS[3]


@pytest.mark.parametrize("adds_bos", [None, False])
def test_llama_3s_matches_whole_words_and_adds_bos_unless_told_not_to(tmp_path, adds_bos):
    backend = Tokenizer(BPE(*vocabulary(), ignore_merges=True))
    split = pre_tokenizers.Split(Regex(QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, bytewise]), decoders.ByteLevel()
    marks = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    original = TokenizersBackend(tokenizer_object=backend, add_bos_token=adds_bos is None, **marks)
    keys = tokenizer_keys(original, "llama-bpe") | {"tokenizer.ggml.add_bos_token": adds_bos}

    assert_same(read(tmp_path, keys, len(original)).tokenizer, original)


def test_a_sentencepiece_vocabulary_gives_the_ids_of_sentencepiece(tmp_path):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LICENSE_LINES),
        model_writer=written,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()), range(600)
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 341]
    keys = {
        "model": "llama",
        "tokens": list(map(original.id_to_piece, ids)),
        "scores": list(map(original.get_score, ids)),
        "token_type": list(map(int, kinds)),
    }
    tokenizer = read(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, 600).tokenizer

    for text in (SAMPLE, "\n".join(LICENSE_LINES[:60]).strip()):
        assert tokenizer.encode(text, add_special_tokens=True) == original.encode(text, add_bos=True)
        assert tokenizer.decode(original.encode(text)) == text


@pytest.mark.slow
def test_smollms_is_the_published_one(tmp_path):
    original = AutoTokenizer.from_pretrained(SMOLLM)
    published = Tokenizer.from_pretrained(SMOLLM)
    tokenizer = read(tmp_path, tokenizer_keys(original, "smollm"), len(original)).tokenizer

    for text in (*TEXTS, "\n".join(LICENSE_LINES)):
        assert tokenizer.encode(text, add_special_tokens=True) == published.encode(text).ids


def test_a_template_for_tools_is_kept_and_a_reply_format_is_found(tmp_path):
    files = read(tmp_path, {"tokenizer.chat_template.tool_use": "{{ tools }}"}, 259)
    templates = {"default": byte_tokenizer().chat_template, "tool_use": "{{ tools }}"}
    assert files.tokenizer.pretrained.chat_template == templates
    assert find_reply_format(files).thoughts is None


@pytest.mark.parametrize(
    ("vocab_size", "message"),
    [(259, "ordinary tokens, but the model has only 259"), (4096, "not that of the GGUF")],
)
def test_another_models_tokenizer_is_refused(tmp_path, vocab_size, message):
    Qwen2Tokenizer(*vocabulary()).save_pretrained(tmp_path / "other")
    with pytest.raises(LoadError, match=f"^tokenizer .*{message}"):
        read(tmp_path, {}, vocab_size, tokenizer=str(tmp_path / "other"))


def test_the_tokenizer_setting_replaces_one_that_is_refused(tmp_path):
    original = byte_tokenizer()
    original.chat_template = CHATML
    original.save_pretrained(tmp_path / "original")
    tokenizer = read(
        tmp_path, {"tokenizer.ggml.pre": "new"}, 259, tokenizer=str(tmp_path / "original")
    ).tokenizer

    assert_same(tokenizer, original)
    assert tokenizer.pretrained.chat_template == CHATML
