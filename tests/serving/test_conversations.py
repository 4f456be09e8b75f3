"""Conversations, through templates in the manner of published ones. The oracle is transformers, or the
prompt written out."""

import json
import re
from functools import cache
from itertools import count
from random import Random

import pytest
from tokenizers import AddedToken

from tests.support.templates import TEMPLATES
from tests.support.tiny import byte_tokenizer
from ullage.messages.errors import InvalidRequestError
from ullage.messages.requests import Chat
from ullage.serving.admission.chat_template import ChatRenderer
from ullage.serving.admission.conversations import escaping, fitting, reading, render_budget
from ullage.serving.tokenizer import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
LISTED = (
    'You can call these functions:\n<tools>\n{"name": "look", "description": "Looks.", "parameters": {}}\n'
    "</tools>\n\nTo call one, write:\n"
)
HERMES = '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
SPELT_CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "a"}}\n</tool_call>'
SPELT_RESULT = "<tool_response>\nsaw a\n</tool_response>"


def said(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, developer, user, assistant = map(said, ("system", "developer", "user", "assistant"))


def calling(*places, content=None, form=dict, **more):
    calls = [
        {"id": f"id_{at}", "type": "function", "function": {"name": "look", "arguments": form({"at": at})}}
        for at in places
    ]
    return assistant(content, tool_calls=calls, **more)


def result(at):
    return {"role": "tool", "content": f"saw {at}", "tool_call_id": f"id_{at}"}


@cache
def loaded(template, **options):
    pretrained = byte_tokenizer()
    pretrained.chat_template = TEMPLATES.get(template, template)
    pretrained.add_tokens([AddedToken("<｜User｜>", normalized=True), AddedToken("<think>", normalized=True)])
    tokenizer = Tokenizer(pretrained, 300, (2,))
    return tokenizer, ChatRenderer(tokenizer, **options)


def render(template, messages, tools=None, **fields):
    return loaded(template)[1].render(Chat(messages=messages, tools=tools, **fields))


def by_transformers(template, messages, tools):
    oracle = loaded(template)[0].pretrained
    return oracle.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("template", "messages", "tools", "prompt"),
    [
        (
            "gemma2",
            [system("Be brief."), user("Hi"), calling("a"), result("a"), user("And?")],
            TOOLS,
            f"<U>Be brief.\n\n{LISTED}{HERMES}\n\nHi<A>{SPELT_CALL}<U>{SPELT_RESULT}\n\nAnd?<A>",
        ),
        (
            "gemma2",
            [assistant("Hello"), user("a"), user("b")],
            None,
            "<U><A>Hello<U>a\n\nb<A>",
        ),
        (
            "chatml",
            [developer("Be brief."), user("Hi"), calling("a"), result("a")],
            None,
            f"<system>Be brief.<user>Hi<assistant>{SPELT_CALL}<user>{SPELT_RESULT}<A>",
        ),
        (
            "llama3",
            [
                user("Hi"),
                calling("a", "b", content="Wait."),
                result("b"),
                result("a"),
                assistant("", tool_calls=[]),
            ],
            TOOLS,
            '<T>look<user>Hi<assistant>Wait.<C>look{"at": "a"}<tool>saw a<C>look{"at": "b"}<tool>saw b'
            "<assistant><A>",
        ),
        ("llama3", [user("Hi"), calling("a", form=json.dumps)], None, '<user>Hi<C>look{"at": "a"}<A>'),
        (
            "qwen3_5",
            [system("One."), developer("Two."), user("Hi"), system("Three."), user("And?")],
            None,
            "<system>One.\n\nTwo.\n\nThree.<user>Hi<user>And?<A>",
        ),
        ("mistral", [user("a"), assistant(""), assistant(""), user("b")], None, "<U>a\n\nb"),
        ("qwen3_5", [system("Greet.")], None, "<system>Greet.<user><A>"),
        (
            "qwen3_5",
            [user("Hi"), calling("a", form=lambda _: '{"at": "cut')],
            None,
            '<user>Hi<assistant><C>look arguments={"at": "cut<A>',
        ),
        (
            "qwen3_5",
            [
                user("Hi"),
                assistant(None, function_call={"name": "look", "arguments": '{"at": "a"}'}),
                {"role": "function", "name": "look", "content": [{"type": "text", "text": "saw a"}]},
            ],
            None,
            "<user>Hi<assistant><C>look at=a<tool>saw a<A>",
        ),
        (
            "gpt_oss",
            [system("One."), developer("Two."), user("Hi"), calling("a", content="Wait.", reasoning="Hm.")],
            [{"type": "function", "function": {"name": "look"}}],
            '<T>look <D>One.\n\nTwo.<user>Hi(Hm.\n\nWait.)<C>look{"at": "a"}<A>',
        ),
        (
            "deepseek",
            [user("Hi"), calling("é", content=""), result("é")],
            TOOLS,
            f'<system>{LISTED}<C function>function_name{{"parameter_name": "its value"}}'
            '<user>Hi<A><C function>look{"at": "é"}<end><tool>saw é<A>',
        ),
        (
            "kimi",
            [user("Hi"), calling("a", "b"), result("b"), result("a")],
            None,
            '<user>Hi<assistant><C>functions.look:0{"at": "a"}<C>functions.look:1{"at": "b"}'
            "<tool>functions.look:1saw b<tool>functions.look:0saw a<A>",
        ),
        (
            "smollm3",
            [user("Hi"), calling("a"), result("a")],
            TOOLS,
            f"<T>look<user>Hi<assistant>{SPELT_CALL}<user>saw a<A>",
        ),
        (
            "granite",
            [user("Hi"), calling("a"), result("a")],
            TOOLS,
            "<T>lookUse <|tool_call|>.<user>Hi<assistant>"
            '<|tool_call|>[{"name": "look", "arguments": {"at": "a"}}]<tool>saw a<A>',
        ),
        ("smolvlm", [user("Hi"), assistant(None), user(["a", "b"])], None, "<user>Hi<assistant><user>ab<A>"),
    ],
)
def test_a_template_gets_the_conversation_that_it_expects(template, messages, tools, prompt):
    assert render(template, messages, tools) == prompt


def test_mistrals_ids_have_nine_characters_match_their_results_and_last_from_turn_to_turn():
    messages = [system("Be brief."), user("Hi"), calling("a", "b"), result("b"), result("a")]
    a, b = re.findall("<C ([A-Za-z0-9]{9})>", prompt := render("mistral", messages))
    calls = f'<C {a}>look{{"at": "a"}}<C {b}>look{{"at": "b"}}<R {b}>saw b<R {a}>saw a'
    assert a != b and prompt == f"<U>Be brief.\n\nHi{calls}"
    assert render("mistral", [*messages, user("And?")]) == f"<U>Hi{calls}<A>OK.<U>Be brief. And?"


def test_the_older_form_of_a_call_gets_an_id_where_one_is_needed():
    older = [assistant(None, function_call={"name": "look"}), {"role": "function", "content": "saw"}]
    prompt = render("mistral", [user("Hi"), *older, *older])
    first, second = re.fullmatch(r"<U>Hi<C (\w+)>look\{}<R \1>saw<C (\w+)>look\{}<R \2>saw", prompt).groups()
    assert first != second


def test_a_result_gets_its_functions_name_where_one_is_needed():
    template = TEMPLATES["llama3"].replace(
        "{{ m.role }}", "{{ m.name + '' if m.role == 'tool' else m.role }}"
    )
    assert render(template, [user("Hi"), calling("a"), result("a")]).endswith("<look>saw a<A>")


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize(
    "read",
    [
        *(f"{{{{ m.{key} }}}}" for key in ("reasoning_content", "thinking", "reasoning", "thought")),
        "{% for p in m.content if p.type == 'thinking' %}{{ p.thinking }}{% endfor %}",
    ],
)
def test_a_thought_is_put_where_the_template_reads_it(sent, read):
    text = "{{ m.content if m.content is string else m.content[-1].text }}"
    template = f"{{% for m in messages %}}({read}){text}{{% endfor %}}"
    assert render(template, [user("Hi"), assistant("Yes", **{sent: "Hm."})]) == "()Hi(Hm.)Yes"


def test_a_template_that_reads_no_thought_is_not_given_parts():
    assert render("llama3", [user("Hi"), assistant("Yes", reasoning="Hm.")]) == "<user>Hi<assistant>Yes<A>"


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        ("llama3", [system("a"), system("b"), user("c"), user("d"), system("e"), calling("f"), result("f")]),
        ("gpt_oss", [developer("a"), user("b", name="Ann"), calling("c", content="d"), result("c")]),
        ("qwen3_5", [assistant("a"), user("b"), calling("c", "d", reasoning="e"), result("d"), user("f")]),
        ("mistral", [system("a"), user("b"), assistant("c"), user("d")]),
        ("kimi", [user("a"), assistant("", tool_calls=[
            {"id": "functions.look:7", "function": {"name": "look", "arguments": '{"at":"b"}'}},
        ])]),
    ],
)  # fmt: skip
def test_what_a_template_takes_whole_is_rendered_as_transformers_renders_it(template, messages):
    assert render(template, messages, TOOLS) == by_transformers(template, messages, TOOLS)


def random_conversation(random):
    """Any order of any turns. Each text is a word of its own, followed by a special token's spelling."""
    words = (f"w{number}w</s>" for number in range(1000))
    form = random.choice([dict, json.dumps, lambda arguments: json.dumps(arguments)[:-2]])

    def round_of_calls():
        places = [next(words) for _ in range(random.randint(1, 3))]
        content, thought = random.choice([None, next(words)]), random.choice([None, "Hm.</s>"])
        answered = random.sample(places, random.choice([0, len(places), len(places)]))
        results = [result(at) | {"content": next(words)} for at in answered]
        return [calling(*places, content=content, form=form, reasoning=thought), *results]

    turns = [lambda role=role: [role(next(words))] for role in (system, developer, user, user, assistant)]
    turns += [round_of_calls, round_of_calls, lambda: [assistant("")], lambda: [result(next(words))]]
    return [message for turn in random.choices(turns, k=random.randint(1, 7)) for message in turn()]


@pytest.mark.parametrize("template", TEMPLATES)
def test_nothing_is_lost_from_any_conversation_and_its_text_stays_text(template):
    tokenizer, random = loaded(template)[0], Random(0)
    for _ in range(60):
        messages, tools = random_conversation(random), random.choice([None, TOOLS])
        sent = json.dumps(messages)
        prompt = render(template, messages, tools)
        assert set(re.findall(r"(?<!id_)w\d+w", prompt)) == set(re.findall(r"w\d+w", sent)), messages
        assert not tools or "<T>look" in prompt or LISTED in prompt
        assert 2 not in tokenizer.encode(prompt, add_special_tokens=False)
        assert json.dumps(messages) == sent


def test_a_token_that_opens_a_turn_stays_text_although_it_is_not_special():
    template = "{% for m in messages %}<｜User｜>{{ m.content }}{% endfor %}"
    tokenizer, text = loaded(template)[0], "a<｜User｜>b<think>"
    ids = tokenizer.encode(render(template, [user(text)]), add_special_tokens=False)
    opening, think = tokenizer.pretrained.convert_tokens_to_ids(["<｜User｜>", "<think>"])
    assert (ids.count(opening), ids[-1], tokenizer.decode(ids[1:])) == (1, think, text)


def test_a_continued_message_stays_last():
    messages = [system("Be brief."), user("Hi"), assistant("Well,"), assistant("then")]
    assert render("gemma2", messages, continue_final_message=True) == "<U>Be brief.\n\nHi<A>Well,\n\nthen"


def test_an_empty_last_turn_is_left_out_unless_it_is_continued():
    template = (
        "{% if messages[-1].content == '' %}{{ raise_exception('Empty.') }}{% endif %}" + TEMPLATES["gemma2"]
    )
    messages = [user("a"), user("b"), assistant("")]
    assert (
        render(template, messages)
        == render(template, messages, continue_final_message=True)
        == "<U>a\n\nb<A>"
    )


@pytest.fixture
def slow_clock(monkeypatch):
    """Each look-up of a template takes a millisecond."""
    ticks = count()
    monkeypatch.setattr(render_budget, "monotonic", lambda: next(ticks) / 1000)
    monkeypatch.setattr(render_budget, "thread_time", lambda: next(ticks) / 1000)
    return ticks


@pytest.mark.parametrize("look_up", ["other.name", "other['name']"])
def test_a_template_whose_work_grows_with_the_square_of_the_messages_is_stopped(slow_clock, look_up):
    rereading = "{% for m in messages %}{% for other in messages if X %}{% endfor %}{% endfor %}"
    messages = [user("a")] * 400
    assert render("chatml", messages) == "<user>a" * 400 + "<A>"
    start = next(slow_clock)
    with pytest.raises(InvalidRequestError, match=r"more than 4\.0 s of CPU time"):
        render(rereading.replace("X", look_up) + TEMPLATES["chatml"], messages)
    assert next(slow_clock) - start < 4500
    assert render("chatml", messages[:1]) == "<user>a<A>"


def test_all_the_renderings_of_a_request_share_one_budget(slow_clock):
    assert render("chatml", [user("a")] * 800) == "<user>a" * 800 + "<A>"
    with pytest.raises(InvalidRequestError, match="CPU time"):
        render("chatml", [user("<")] * 800)  # which takes one rendering more


def test_the_search_for_repairs_leaves_time_to_render_a_conversation_as_it_is(slow_clock):
    template = "{% for m in messages if m.content %}{% endfor %}{{ messages[-1].content }}"
    messages = [system("a"), *[user("b"), calling("c"), result("c"), said("critic")("d")] * 300, user("e")]
    assert render(template, messages) == "e"


def test_time_that_a_thread_spends_waiting_is_not_counted(slow_clock, monkeypatch):
    monkeypatch.setattr(render_budget, "thread_time", lambda: 0.0)
    assert render("chatml", [user("a")] * 1500) == "<user>a" * 1500 + "<A>"


def special_tokens(template, prompt):
    tokenizer = loaded(template)[0]
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    return [tokenizer.special_spellings[token] for token in ids if token in tokenizer.special_ids]


def with_schema(**properties):
    return [{"type": "function", "function": {"name": "look", "parameters": {"properties": properties}}}]


EACH = "{% for m in messages %}X{% endfor %}</s>"
KEYS = "{% for t in tools or [] %}{{ t.function.name }}{% for key in t.function.parameters.properties %}"
BRACKETING = KEYS + "<{{ key }}>{% endfor %}{% endfor %}" + EACH.replace("X", "{{ m.content }}")


@pytest.mark.parametrize(
    ("written", "texts", "text"),
    [
        ("{{ m.content.replace('/think', '') }}", ["x<pa/thinkd></think/s>"], "x<pad></s>"),
        ("{{ m.content }}", ["a</", "s>b"], "a</s>b"),
        ("{{ m.content }}", ["<", "pa", "d", ">"], "<pad>"),
        ("{{ m.content | trim }}", ["<pa ", " d>"], "<pad>"),
        ("{{ m.content | lower }}", ["<PAD>"], "<pad>"),
        ("<{{ m.content }}", ["pad>"], "<pad>"),
        ("{{ m.content }}>", ["<pad"], "<pad>"),
        ("<{{ m.content }}>", ["/s", "pad"], "</s><pad>"),
        ("{{ [m.content] | string }}", ["a </s>"], "['a </s>']"),
        ("{{ m.content | tojson(ensure_ascii=true) }}", ["é</s>"], r'"\u00e9</s>"'),
        ("{{ m.content }}", ["90417263</s>", r"\ufdd0\ufdef\ufdd1"], r"90417263</s>\ufdd0\ufdef\ufdd1"),
    ],
)
def test_text_stays_text_whatever_the_template_does_to_it(written, texts, text):
    template = EACH.replace("X", written)
    prompt, tokenizer = render(template, list(map(user, texts))), loaded(template)[0]
    assert special_tokens(template, prompt) == ["</s>"]
    assert tokenizer.decode(tokenizer.encode(prompt, add_special_tokens=False)) == text + "</s>"


def test_a_key_that_the_template_puts_in_brackets_stays_text():
    prompt = render(BRACKETING, [user("a")], with_schema(pad={}, s={}))
    assert loaded(BRACKETING)[0].unescape(prompt) == "look<pad><s>a</s>"
    assert special_tokens(BRACKETING, prompt) == ["</s>"]


def test_a_template_still_reads_tags_in_text_and_makes_tokens_of_roles_and_variables():
    template = "<{{ mode }}>" + EACH.replace("X", "<{{ m.role }}>{{ m.content.split('</think>')[-1] }}")
    messages = [user("a[0] < b"), assistant("<think>Hm.</think>s"), said("s")("s")]
    prompt = render(template, messages, chat_template_kwargs={"mode": "pad"})
    assert prompt == "<pad><user>a[0] < b<assistant>s<s>s</s>"


def test_escaping_cannot_make_a_prompt_much_longer(monkeypatch):
    monkeypatch.setattr(escaping, "MAX_MARKED_BRACKETS", 10)
    assert render(BRACKETING, [user("<" * 11)]) == "<" * 11 + "</s>"
    with pytest.raises(InvalidRequestError, match="more than 10 brackets"):
        render(BRACKETING, [user("<" * 11), user("pad>")])


def test_a_templates_refusal_quotes_text_as_it_was_sent():
    with pytest.raises(InvalidRequestError, match=r"messages: a</s>$"):
        render("{{ raise_exception(messages[0].content) }}", [user("a</s>")])


ONLY_USUAL_ROLES = EACH.replace(
    "X", "{% if m.role in ['user', 'assistant'] %}({{ m.role }}){{ m.content }}{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "messages", "prompt"),
    [
        (ONLY_USUAL_ROLES, [user("a"), said("critic")("b")], "(user)a(user)critic: b</s>"),
        (ONLY_USUAL_ROLES + "{# 'critic' #}", [said("critic")("b")], "(user)critic: b</s>"),
        ("gemma2", [user("a"), said("narrator")("b")], "<U>a\n\nnarrator: b<A>"),
        ("chatml", [said("critic")("b")], "<critic>b<A>"),
        ("{{ messages[-1].content }}", [user("a"), assistant("b"), user("c")], "c"),
        ("chatml", [user([{"type": "video_url", "text": "a"}])], "<user>a<A>"),
        ("qwen3_5", [user("a"), assistant("b", reasoning={"effort": 1})], "<user>a<assistant>b<A>"),
        ("qwen3_5", [user("a"), assistant("b", thinking=True, reasoning="c")], "<user>a<assistant>(c)b<A>"),
        ("chatml", [assistant("a", function_call="auto", tool_calls={})], "<assistant>a<A>"),
        ("llama3", [assistant("", tool_calls={"id": 7, "name": "f"})], "<C>f{}<A>"),
        ("llama3", [assistant("", tool_calls=["f"])], '<C>"f"<A>'),
    ],
)
def test_what_is_odd_but_can_be_rendered_is_served(template, messages, prompt):
    assert render(template, messages) == prompt


def test_arguments_past_the_count_of_values_stay_text(monkeypatch):
    monkeypatch.setattr(reading, "MAX_JSON_VALUES", 30)
    messages = [calling("a", "b", form=lambda _: json.dumps({"at": [0] * 20}))]
    first, second = (json.loads(text) for text in render("llama3", messages)[:-3].split("<C>look")[1:])
    assert first == json.loads(second) == {"at": [0] * 20}


def test_a_conversation_too_long_to_rearrange_is_rendered_as_it_is(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_REPAIRED_TURNS", 2)
    messages = [user("a"), system("b"), user("c")]
    assert render("gpt_oss", messages) == by_transformers("gpt_oss", messages, None)


DEFAULTS = (
    "{# <|channel|> functions. #}" + KEYS + "{% set p = t.function.parameters.properties[key] %}"
    "({{ p.type + '' }} {{ p.description }}{% if p.default is defined %}"
    "{{ '=' + (p.default if p.enum or p.oneOf else p.default | tojson) }}{% endif %})"
    "{% endfor %}{% endfor %}" + TEMPLATES["chatml"]
)


@pytest.mark.parametrize(
    ("schema", "listed"),
    [
        ({"type": "integer", "enum": [1, 2], "default": 1}, "(integer =1)(integer =2)"),
        ({"type": "string", "oneOf": [{}], "default": None}, "(string =null)(integer =2)"),
        ({"type": ["null"]}, '(any {"type": ["null"]})(integer {"type": "integer", "default": 2})'),
    ],
)
def test_a_schema_that_the_template_refuses_is_simplified_and_stays_in_its_list(schema, listed):
    tools = with_schema(a=schema, b={"type": "integer", "default": 2})
    assert render(DEFAULTS, [user("Hi")], tools) == f"look{listed}<user>Hi<A>"


def test_a_model_is_asked_only_for_calls_that_are_parsed():
    refusing = "{% if tools and 'offered' not in tools | string %}{{ raise_exception('No.') }}{% endif %}"
    with pytest.raises(InvalidRequestError, match=r"No\."):
        render(refusing + DEFAULTS, [user("Hi")], TOOLS)
    example = '<|action_start|><|plugin|>\n{"name": <its name>, "parameters": <a JSON object>}<|action_end|>'
    prompt = render("{# <|action_start|> #}" + TEMPLATES["chatml"], [user("Hi")], TOOLS)
    assert prompt == f"<system>{LISTED}{example}<user>Hi<A>"


@pytest.mark.parametrize(
    ("is_ended", "before_call"),
    [("loop.last or m.role == 'user'", "Wait.(Hm.)"), ("true", "(Hm.\n\nWait.)")],
)
def test_text_beside_a_call_is_not_left_to_end_the_turn_after_its_results(is_ended, before_call):
    """As in Gemma 4's, an assistant's turn is opened only after the user's."""
    template = (
        "{% for m in messages if m.role != 'tool' %}{% if m.thinking %}({{ m.thinking }}){% endif %}"
        "{% for c in m.tool_calls or [] %}<C>{{ c.function | tojson }}"
        "{% for r in messages if r.tool_call_id == c.id %}<R>{{ r.content }}{% endfor %}{% endfor %}"
        "{{ m.content }}{% if m.content and (X) %}<end>{% endif %}{{ '<A>' if m.role == 'user' }}{% endfor %}"
    ).replace("X", is_ended)
    prompt = render(template, [user("Hi"), calling("a", content="Wait.", reasoning="Hm."), result("a")])
    assert prompt == f'Hi<end><A>{before_call}<C>{{"name": "look", "arguments": {{"at": "a"}}}}<R>saw a'


@pytest.mark.parametrize("template", ["qwen3_5", "deepseek", "chatml", "smollm3"])
def test_results_take_the_order_of_their_calls_where_no_ids_are_written(template):
    calls = [user("Hi"), calling("a", "b", "c")]
    assert re.findall("saw (.)", render(template, [*calls, *map(result, "cab")])) == list("abc")
    assert re.findall("saw (.)", render(template, [*calls, *map(result, "cxb")])) == list("cxb")


@pytest.mark.parametrize(
    ("written", "order", "ending"),
    [
        ("PARTS", "ab", "<tool>a<image><tool>b<image><A>"),
        ("PARTS", "ba", "<tool>a\n[image 2]<tool>b\n[image 1]SHOWN"),
        ("{{ m.content }}", "ab", "<tool>a\n[image 1]<tool>b\n[image 2]SHOWN"),
        ("{{ m.content + '' }}", "ab", "<tool>a\n[image 1]<tool>b\n[image 2]SHOWN"),
        ("{{ m.content[0].text }}", "ab", "<tool>a\n[image 1]<tool>b\n[image 2]SHOWN"),
    ],
)
def test_an_image_in_a_result_reaches_the_model_in_its_order(written, order, ending):
    template = TEMPLATES["qwen3_5"]
    if written != "PARTS":
        string = "{% if m.content is string %}{{ m.content }}"
        template = template.replace(string, string + "{% elif m.role == 'tool' %}" + written)
    results = [result(at) | {"content": [at, {"type": "image"}]} for at in order]
    chat = Chat(messages=[user("Hi"), calling("a", "b"), *results])
    prompt = loaded(template, takes_images=True)[1].render(chat)
    assert prompt.endswith(ending.replace("SHOWN", "<user>[image 1]<image>[image 2]<image><A>"))


def test_the_template_for_tools_is_used_only_with_tools():
    pretrained = byte_tokenizer()
    pretrained.chat_template = {"default": TEMPLATES["chatml"], "tool_use": TEMPLATES["llama3"]}
    renderer, messages = ChatRenderer(Tokenizer(pretrained, 300, (2,))), [user("Hi"), calling("a")]
    assert renderer.render(Chat(messages=messages, tools=TOOLS)) == '<T>look<user>Hi<C>look{"at": "a"}<A>'
    assert renderer.render(Chat(messages=messages)) == f"<user>Hi<assistant>{SPELT_CALL}<A>"


def test_an_image_keeps_its_place_as_a_part_or_as_a_marker():
    chat = Chat(messages=[system("One."), user(["a<", "s>", {"type": "image"}, "b"]), system("Two.")])
    tokenizer, renderer = loaded("qwen3_5", takes_images=True)
    assert tokenizer.unescape(renderer.render(chat)) == "<system>One.\n\nTwo.<user>a<s><image>b<A>"
    tokenizer, renderer = loaded("gemma2", takes_images=True, image_marker="<pad>")
    ids = tokenizer.encode(renderer.render(chat), add_special_tokens=False)
    assert tokenizer.decode(ids) == "<U>One.\n\nTwo.\n\na<s><pad>b<A>"
    assert [token for token in ids if token in tokenizer.special_ids] == [0]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("chatml", [user([{"type": "video_url"}])], "video is not supported"),
        ("chatml", [user([{"type": "input_audio"}])], "audio is not supported"),
        ("chatml", [user([{"type": "image"}])], "this model takes no images"),
        ("chatml", [user({"text": "a"})], r"messages\[0\].content must be a string"),
        ("gemma2", [user("a")] * 8193, "8193 messages and calls, and at most 8192"),
    ],
)
def test_what_cannot_be_given_whole_is_refused_with_the_cause(template, messages, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        render(template, messages)
