"""Text in and out, with SmolLM2's tokenizer and a SentencePiece-style one. The oracle decodes all at once."""

from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ullage.config.limits import MIB, Limits
from ullage.grammars.matchers import Grammars
from ullage.messages.errors import InvalidRequestError
from ullage.messages.requests import Chat, Request, SamplingParams, TokenScore
from ullage.serving.admission.input_processor import InputProcessor
from ullage.serving.output.sample import Sample
from ullage.serving.output.text_rules import text_rules
from ullage.serving.tokenizer import Tokenizer
from ullage_protocol.value_types import StructuredOutput


def sentencepiece_tokenizer(*, normalized_specials=False):
    """Llama 2's pipeline: ▁ for a space, bytes as a fallback, a BOS, and a leading space stripped."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁aok,123459", "▁o", "▁ok", "▁a"]
    merges = [("▁", "o"), ("▁o", "k"), ("▁", "a")]
    backend = tokenizers.Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    bos, eos = (AddedToken(text, special=True, normalized=normalized_specials) for text in pieces[1:3])
    backend.add_special_tokens([bos, eos])
    template = "<s>{% for m in messages %}{{ m.role }} {{ m.content }} </s>{% endfor %}"
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=template
    )
    return Tokenizer(pretrained, len(pieces), ())


@pytest.fixture(scope="module", params=["SmolLM2", "SentencePiece"])
def tokenizer(request, smollm_tokenizer):
    return smollm_tokenizer if request.param == "SmolLM2" else sentencepiece_tokenizer()


def admit(tokenizer, prompt, max_model_len=8192, reply_format=None, **sampling):
    limits = Limits(
        max_model_len=max_model_len,
        max_num_seqs=4,
        max_num_batched_tokens=16,
        block_size=16,
        vocab_size=tokenizer.size,
        max_logprobs=20,
        max_queued_requests=4,
        max_queued_bytes=128 * MIB,
    )
    processor = InputProcessor(
        limits, tokenizer, Grammars(SimpleNamespace(eos_token_ids=())), None, reply_format
    )
    processor.screen(request := Request(prompt, SamplingParams(**sampling)))
    return processor.admit(request)


def ids_of(tokenizer, text):
    return tokenizer.pretrained.encode(text, add_special_tokens=False)


def at_once(tokenizer, ids, skip_special_tokens=True):
    """The reply as it reads after a prompt."""
    backend = tokenizer.pretrained.backend_tokenizer
    return backend.decode(ids_of(tokenizer, "ok") + ids, skip_special_tokens=skip_special_tokens)[2:]


def score(token):
    return TokenScore(token, -1.0, 1, (), ())


def streamed(tokenizer, ids, least_count=0, prompt=(5,), **sampling):
    """The text that each token releases, and then the text that an end-of-sequence token does."""
    admitted = admit(tokenizer, prompt, min_tokens=least_count, **sampling)
    sample, pieces = Sample(admitted, tokenizer), []
    for token in ids:
        sample.extend([score(token)], None)
        pieces.append(sample.take_update().text)
        if sample.finish_reason:
            return pieces
    sample.extend([score(2)], "stop")
    return [*pieces, sample.take_update().text]


def byte_token(tokenizer, byte):
    return next(token for token in range(600) if tokenizer.token_bytes(token) == bytes([byte]))


def test_a_character_is_held_back_until_it_is_whole(tokenizer):
    ids = ids_of(tokenizer, "鑫 🦒 ok")
    pieces = streamed(tokenizer, ids)
    assert "".join(pieces) == at_once(tokenizer, ids) and "".join(pieces).endswith("鑫 🦒 ok")
    assert "" in pieces[:-1] and pieces[-1] == ""


def test_a_reply_that_ends_anywhere_equals_its_ids_decoded_at_once(tokenizer):
    ids = [*ids_of(tokenizer, "鑫 🦒 ok"), byte_token(tokenizer, 0x80), *ids_of(tokenizer, "ok \ufffd a")]
    for count in range(len(ids) + 1):
        assert "".join(streamed(tokenizer, ids[:count])) == at_once(tokenizer, ids[:count])


def test_a_broken_byte_does_not_spoil_the_characters_beside_it(tokenizer):
    ids = [byte_token(tokenizer, byte) for byte in (*"é".encode(), 0x80, *"é\n".encode())]
    assert streamed(tokenizer, ids) == ["", "é", "\ufffd", "", "é", "\n", ""]


def test_no_space_is_lost_to_a_decoder_that_strips_the_first():
    tokenizer = sentencepiece_tokenizer()
    assert streamed(tokenizer, ids_of(tokenizer, "ok a  ok")) == [" ok", " a", " ", " ok", ""]


@pytest.mark.parametrize("skip", [True, False])
def test_random_ids_stream_as_they_decode(smollm_tokenizer, skip):
    tokenizer, random = smollm_tokenizer, Random(0)
    broken = [token for token in range(tokenizer.size) if "\ufffd" in tokenizer.token_text(token)]
    strays = [token for token in broken if tokenizer.token_text(token) == "\ufffd"]
    for pool, length in [(broken + list(range(40)), 12)] * 200 + [(strays, 300)] * 20:
        ids = random.choices(pool, k=length)
        pieces = streamed(tokenizer, ids, skip_special_tokens=skip, ignore_eos=True)
        assert "".join(pieces) == at_once(tokenizer, [*ids, 2], skip)


def test_a_chat_reply_reads_as_transformers_decodes_it_and_a_continuation_as_it_follows(tokenizer):
    messages = [{"role": "user", "content": "ok"}, {"role": "assistant", "content": "a"}]
    words = [[1], *(ids_of(tokenizer, word) for word in ("ok", " ok", " ", "鑫", " 🦒", ","))]
    words.append([byte_token(tokenizer, 0x80), *ids_of(tokenizer, "ok")])
    for seed in range(100):
        random = Random(seed)
        words_drawn = random.choices(words, k=random.randint(1, 4))
        ids = [token for word in words_drawn for token in (*word, *ids_of(tokenizer, "a") * (len(word) > 2))]
        skip = random.random() < 0.5
        reply = "".join(streamed(tokenizer, ids, prompt=Chat(messages=messages), skip_special_tokens=skip))
        assert reply == tokenizer.pretrained.decode(ids, skip_special_tokens=skip), seed
        continued = Chat(messages=messages, continue_final_message=True)
        assert "".join(streamed(tokenizer, ids, prompt=continued)) == at_once(tokenizer, ids), seed


def constrained(tokenizer, text, structure, **sampling):
    """The update of a chat in which a constraint made the model write `text`, and then stop."""
    chat = Chat(messages=[{"role": "user", "content": "ok"}])
    rules = text_rules(Request(chat, SamplingParams(structured_outputs=structure, **sampling)), tokenizer)
    sample = Sample(replace(admit(tokenizer, chat, **sampling), text_rules=rules), tokenizer)
    sample.extend(list(map(score, [*ids_of(tokenizer, text), 2])), "stop")
    return sample.take_update()


def test_a_chat_reply_keeps_a_first_space_that_its_grammar_counted():
    assert constrained(sentencepiece_tokenizer(), "ok", StructuredOutput("regex", " ok")).text == " ok"


def test_json_that_a_stop_string_cuts_short_ends_with_length(tokenizer):
    def reason(stop, kind="json", **sampling):
        structure = StructuredOutput(kind, "{}")
        return constrained(tokenizer, '{"a": [1, 2]}', structure, stop=(stop,), **sampling).finish_reason

    assert reason(",") == reason("}") == reason("]", include_stop_str_in_output=True) == "length"
    assert reason("!") == reason("}", include_stop_str_in_output=True) == reason(",", "regex") == "stop"


def test_token_bytes_join_to_the_text(tokenizer):
    joined = b"".join(map(tokenizer.token_bytes, ids_of(tokenizer, "鑫 🦒 ok\xad\n")))
    assert joined.decode().lstrip() == "鑫 🦒 ok\xad\n"


def test_a_stop_string_is_cut_and_a_false_start_is_released(tokenizer):
    ids = ids_of(tokenizer, "1, 2, 3, 4, 5")
    assert "".join(streamed(tokenizer, ids, stop=("4, 5",))).lstrip() == "1, 2, 3, "
    assert "".join(streamed(tokenizer, ids, stop=("4, 9",))).lstrip() == "1, 2, 3, 4, 5"
    assert streamed(tokenizer, ids, stop=("4, 5, 6",))[-1] == "4, 5"


def test_a_stop_string_that_spells_a_special_token_is_found_although_the_token_is_skipped(tokenizer):
    ok, a = ids_of(tokenizer, "ok ok a")[1:]
    ids, special = [ok, 1, a, ok], tokenizer.special_spellings[1]

    def text(*stop, **sampling):
        return "".join(streamed(tokenizer, ids, stop=stop, **sampling))

    assert text(special) == text(special, skip_special_tokens=False) == " ok"
    assert text(f"k{special} a") == " o"
    assert text(f"k{special} a", include_stop_str_in_output=True) == " ok a"
    assert text(special + "!") == text(special[:2]) == " ok a ok"
    assert text("k a") == " o"


def test_a_stop_string_is_found_in_a_character_that_the_reply_left_unfinished(tokenizer):
    ids = [*ids_of(tokenizer, "ok"), byte_token(tokenizer, 0xE9)]
    assert "".join(streamed(tokenizer, ids, stop=("k\ufffd",))).lstrip() == "o"


def test_random_stop_strings_cut_where_a_search_of_the_whole_text_does(tokenizer):
    random = Random(0)

    def text(most):
        return "".join(random.choices("aok 鑫", k=random.randint(1, most)))

    for _ in range(500):
        ids, stops, keep = ids_of(tokenizer, text(30)), (text(4), text(4) + "k"), random.random() < 0.5
        least_count = random.choice([0, 3])
        whole, unstoppable = at_once(tokenizer, ids), "".join(streamed(tokenizer, ids[:least_count])[:-1])
        ends = [end for end in range(len(unstoppable) + 1, len(whole) + 1) if whole[:end].endswith(stops)]
        expected = whole[: ends[0]] if ends else whole
        if ends and not keep:
            expected = expected.removesuffix(max(filter(expected.endswith, stops), key=len))
        pieces = streamed(tokenizer, ids, least_count, stop=stops, include_stop_str_in_output=keep)
        assert "".join(pieces) == expected


def test_a_prompt_has_one_bos_whether_the_tokenizer_or_the_template_adds_it():
    tokenizer = sentencepiece_tokenizer()
    for prompt in ("ok", Chat(messages=[{"role": "user", "content": "ok"}])):
        ids = admit(tokenizer, prompt).prompt
        assert ids[0] == 1 and ids.count(1) == 1


def check_special_tokens_stay_text(tokenizer):
    def prompt(text):
        return admit(tokenizer, Chat(messages=[{"role": "user" + text, "content": text}]))

    def specials(admitted):
        return [token for token in admitted.prompt if token in tokenizer.special_ids]

    spelt = " ".join(token.content for token in tokenizer.pretrained.added_tokens_decoder.values())
    for text in (f"a {spelt} {spelt.replace(' ', '')}", "a " + tokenizer.escape_special_tokens(spelt)):
        admitted, plain_text = prompt(text), tokenizer.unescape(text)
        assert specials(admitted) == specials(prompt("a")) != []
        assert (
            admitted.prompt_text.count(plain_text) == tokenizer.decode(admitted.prompt).count(plain_text) == 2
        )


def test_special_tokens_spelt_in_messages_stay_text(tokenizer):
    check_special_tokens_stay_text(tokenizer)


def test_special_tokens_that_are_found_after_normalising_stay_text_too():
    check_special_tokens_stay_text(sentencepiece_tokenizer(normalized_specials=True))


def test_smollm_prompts_are_tokenised_as_transformers_does(smollm_tokenizer):
    oracle = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "Is 2 < 3 |> 鑫?"}]
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert admit(smollm_tokenizer, Chat(messages=messages)).prompt == expected
    assert admit(smollm_tokenizer, "<|im_start|>raw").prompt == oracle.encode("<|im_start|>raw")


def test_smollms_last_id_is_49151(smollm_tokenizer):
    assert admit(smollm_tokenizer, (49151,), stop_token_ids=(49151,)).prompt == [49151]
    with pytest.raises(InvalidRequestError, match="49152, but must be from 0 to 49151"):
        admit(smollm_tokenizer, (49152,))


def test_a_request_whose_reply_could_fill_the_queue_is_refused(smollm_tokenizer):
    with pytest.raises(InvalidRequestError, match=r"one request may take 64\.0 MiB"):
        admit(smollm_tokenizer, "ok", n=8, max_tokens=None, logprobs=20)


def test_a_long_context_does_not_raise_the_price_of_a_reply_with_no_max_tokens(smollm_tokenizer):
    short, long = (admit(smollm_tokenizer, "ok", length, max_tokens=None) for length in (8193, 131_072))
    assert (long.held_bytes, long.max_length) == (short.held_bytes, 131_072)


def test_a_reply_with_no_max_tokens_ends_at_the_size_that_one_request_may_take(smollm_tokenizer):
    admitted = admit(smollm_tokenizer, "ok", 131_072, max_tokens=None, n=2, logprobs=20)
    assert admitted.bytes_with(2 * (admitted.max_length - 1)) == pytest.approx(64 * MIB, abs=6000)
