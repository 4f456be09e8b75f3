"""Tokenizer files as they are published. The oracles are tiktoken, sentencepiece and mistral_common."""

import json
import re
import unicodedata
from random import Random
from types import SimpleNamespace

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest

from tests.support import vocabularies
from tests.support.tiny import CHAT_TEMPLATE, TINY_SHAPE, byte_tokenizer
from tests.support.vocabularies import LICENSE_LINES, SAMPLE
from ullage.config.settings import Settings
from ullage.messages.errors import LoadError
from ullage.messages.requests import Chat
from ullage.models.checkpoints.generation_config import eos_token_ids, sampling_defaults
from ullage.serving.admission.chat_template import ChatRenderer
from ullage.serving.model_files import read_model
from ullage.serving.tokenizer import load_tokenizer

OWN_CODE = {"auto_map": {"AutoConfig": "tokenization.Config"}}
HELLO = [{"role": "user", "content": "Hello"}]


def load(folder, model_type, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | config))
    decoder = SimpleNamespace(vocab_size=1000)
    checkpoint = SimpleNamespace(folder=str(folder), tokenizer_path=None, decoder=decoder, eos_token_ids=())
    return load_tokenizer(checkpoint)


def texts():
    random = Random(0)
    spans = (sorted(random.sample(range(len(SAMPLE)), 2)) for _ in range(100))
    return [SAMPLE, "cafe\u0301 🦒\0", *LICENSE_LINES[:30], *(SAMPLE[start:end] for start, end in spans)]


def assert_encodes_as(tokenizer, encode, normal=str):
    for text in texts():
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == encode(normal(text)) and tokenizer.decode(ids) == normal(text), text
    for spelling in tokenizer.special_spellings.values():
        for text in (spelling, f"a {spelling}b"):
            ids = tokenizer.encode(tokenizer.escape_special_tokens(text), add_special_tokens=False)
            assert not tokenizer.special_ids & set(ids) and tokenizer.decode(ids) == text


def chat_ids(tokenizer, messages, tools=None):
    text = tokenizer.pretrained.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False
    )
    return tokenizer.encode(text, add_special_tokens=False)


def test_qwens_ranks_get_their_pattern_special_tokens_and_chatml(tmp_path):
    oracle = vocabularies.write_qwen_tiktoken(tmp_path)
    tokenizer = load(tmp_path, "qwen", **OWN_CODE)
    assert_encodes_as(tokenizer, oracle.encode, lambda text: unicodedata.normalize("NFC", text))
    assert (tokenizer.size, tokenizer.gaps) == (oracle.n_vocab, ())
    raw = "a<|extra_204|><|endoftext|>"
    assert tokenizer.encode(raw, add_special_tokens=True) == oracle.encode(raw, allowed_special="all")
    assert oracle.decode(sorted(tokenizer.eos_token_ids)) == "<|endoftext|><|im_start|><|im_end|>"
    prompt = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )
    assert chat_ids(tokenizer, HELLO) == oracle.encode(prompt, allowed_special="all")


def test_qwens_generation_config_is_understood():
    generation = {"chat_format": "raw", "max_window_size": 6144, "top_k": 0, "stop_words_ids": [[7]]}
    assert eos_token_ids(generation | {"eos_token_id": 5}, 10) == [5, 7]
    assert sampling_defaults(generation) == {"top_k": 0}
    with pytest.raises(ValueError, match="stop_words_ids must list single tokens"):
        eos_token_ids({"stop_words_ids": [[7, 8]]}, 10)


@pytest.mark.parametrize("part", ["text_config", "llm_config"])
def test_the_end_of_a_reply_is_found_in_a_composite_config(part):
    assert eos_token_ids({"eos_token_id": None, part: {"eos_token_id": [2, 3]}}, 10) == [2, 3]
    assert eos_token_ids({"eos_token_id": 0, part: {"eos_token_id": 2}}, 10) == [0]


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25"])
def test_kimis_ranks_get_their_pattern_and_their_named_tokens(tmp_path, model_type):
    oracle = vocabularies.write_kimi(tmp_path)
    tokenizer = load(tmp_path, model_type, **OWN_CODE)
    assert_encodes_as(tokenizer, oracle.encode)
    assert (tokenizer.size, tokenizer.gaps) == (oracle.n_vocab, ())
    raw = "".join(sorted(oracle.special_tokens_set))
    assert tokenizer.encode(raw, add_special_tokens=True) == oracle.encode(raw, allowed_special="all")
    assert oracle.encode_single_token("<|tool_call_begin|>") not in tokenizer.special_ids
    assert oracle.decode(chat_ids(tokenizer, HELLO)).startswith("[BOS]<|im_start|>user\nHello")


@pytest.mark.parametrize("model_type", ["internlm2", "internvl_chat"])
def test_internlm2s_added_tokens_take_the_ids_of_unused_pieces(tmp_path, model_type):
    oracle = vocabularies.write_internlm2(tmp_path, appended=["<img>", "<IMG_CONTEXT>"])
    byte_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))  # its own class reads none
    tokenizer = load(tmp_path, model_type, **OWN_CODE)
    assert_encodes_as(tokenizer, oracle.encode)
    end, start = oracle.piece_to_id(["[UNUSED_TOKEN_2]", "[UNUSED_TOKEN_3]"])
    ids = tokenizer.encode("<|im_start|>the Work<IMG_CONTEXT><|im_end|>", add_special_tokens=True)
    assert ids == [oracle.bos_id(), start, *oracle.encode("the Work"), oracle.vocab_size() + 1, end]
    assert set(tokenizer.eos_token_ids) == {oracle.eos_id(), end, start}


def mistral_conversation(version):
    call = {"id": "abcDEF123", "type": "function", "function": {"name": "look", "arguments": {"at": "世界"}}}
    return [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Yes?"} | ({"reasoning_content": "Hm."} if version >= 13 else {}),
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "It's there.", "tool_call_id": call["id"]},
    ]


@pytest.mark.parametrize("version", [3, 7, 11, 13])
def test_tekken_alone_encodes_text_and_conversations_as_mistral_common_does(tmp_path, version):
    oracle = vocabularies.write_tekken(tmp_path, version)
    tokenizer, plain = load(tmp_path, "mistral"), oracle.instruct_tokenizer.tokenizer
    assert_encodes_as(tokenizer, lambda text: plain.encode(text, bos=False, eos=False))
    assert tokenizer.encode("a", add_special_tokens=True) == plain.encode("a", bos=True, eos=False)
    assert (tokenizer.size, tokenizer.eos_token_ids) == (plain.n_words, (plain.eos_id,))
    tools = [{"type": "function", "function": {"name": "look", "description": "", "parameters": {}}}]
    messages = mistral_conversation(version)
    expected = oracle.encode_chat_completion(ChatCompletionRequest.from_openai(messages, tools)).tokens
    assert chat_ids(tokenizer, messages, tools) == expected
    renderer = ChatRenderer(tokenizer)
    as_sent = json.loads(json.dumps(messages).replace("abcDEF123", "call_0123456789"))
    shortened = renderer.render(Chat(messages=as_sent, tools=tools))
    whole = re.escape(tokenizer.decode(expected)).replace("abcDEF123", "[a-z0-9]{9}")
    assert re.fullmatch(whole, shortened)


@pytest.mark.parametrize("model_type", ["mistral", "mistral3"])
def test_a_tokenizer_json_beside_tekken_is_read_although_mistral_common_is_installed(tmp_path, model_type):
    vocabularies.write_tekken(tmp_path, 7)
    byte_tokenizer().save_pretrained(tmp_path)
    assert chat_ids(load(tmp_path, model_type), HELLO) == byte_tokenizer().encode(
        "<s>user\nHello</s><s>assistant\n"
    )


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "unheard_of", "rope_scaling": {"type": "yarn"}} | OWN_CODE,
        {"model_type": "llama", "hidden_size": 65, "num_attention_heads": 4},
        {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", "attn_factor": 0.9}},
    ],
)
@pytest.mark.parametrize("has_own_class", [False, True])
def test_no_config_stops_a_tokenizer_json_from_loading(tmp_path, config, has_own_class):
    byte_tokenizer().save_pretrained(tmp_path)
    if has_own_class:
        settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization.Own", None]}}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load(tmp_path, **config).encode("a b", add_special_tokens=False) == byte_tokenizer().encode("a b")


def test_a_named_template_does_not_hide_the_default_one(tmp_path):
    vocabularies.write_internlm2(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(CHAT_TEMPLATE)
    templates = load(tmp_path, "internlm2").pretrained.chat_template
    assert templates == {"default": vocabularies.CHATML, "tool_use": CHAT_TEMPLATE}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("qwen.tiktoken", "YQ== 0\n", "no token for the byte 0"),
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("tekken.json", '{"vocab": []}', "missing required field `config`"),
    ],
)
def test_a_damaged_vocabulary_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | TINY_SHAPE))
    (tmp_path / name).write_text(text)
    with pytest.raises(LoadError, match=cause):
        read_model(Settings(model=str(tmp_path), load_format="dummy"), 0)
