"""The grammar that forces calls in a model's own format, or constrains those that it chooses to make."""

import msgspec

from ullage_client.gateway.bodies import Function
from ullage_client.gateway.errors import FieldError
from ullage_client.gateway.replies.markers import tags_in
from ullage_client.gateway.tools.argument_grammar import argument_grammar
from ullage_client.gateway.tools.choice import ToolUse
from ullage_client.gateway.tools.lark import Lark, quoted, standalone, too_large
from ullage_protocol.replies.call_formats import CallFormat, JsonCall
from ullage_protocol.replies.reply_format import ReplyFormat
from ullage_protocol.schemas import MAX_GRAMMAR_CHARACTERS, OR_TEXT_GRAMMAR_HEADER, Schema, constraining_part

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_BEGINS_WITH_BRACE = r"/(?s:[\s\x1c-\x1f]*\{.*)/"


def call_grammar(reply_format: ReplyFormat, use: ToolUse, or_json: Schema | None = None) -> str:
    """Lark for llguidance. Unless calls are forced, a reply may be text, or JSON under `or_json` if given."""
    form, lark = reply_format.call_format, Lark(reply_format.special_tokens)
    lead = _lead(form)
    if use.is_forced:
        return lark.grammar(f"{lark.markup(lead)} {_calls(lark, form, use, checks_all=True)}")
    if or_json is not None:
        reply = lark.json(constraining_part(or_json), "`response_format`")
        if not lead:
            return lark.grammar(" | ".join([*(_bare_call(lark, form, each) for each in use.callable), reply]))
        calls = _calls(lark, form, use, checks_all=True)
        return lark.grammar(f"{lark.markup(lead)} {calls} | {lark.markup(form.answer_opening)} {reply}")
    return lark.grammar(_text_or_calls(lark, form, use), OR_TEXT_GRAMMAR_HEADER)


def _text_or_calls(lark: Lark, form: CallFormat, use: ToolUse) -> str:
    """The text holds nothing that the parser would take for a call."""
    triggers = dict.fromkeys(_trigger(each) for each in (form, *form.variants) if _lead(each))
    text = lark.text_without(triggers)
    if not _lead(form):
        text = lark.terminal(f"{text} & ~{_BEGINS_WITH_BRACE}")
    alternatives = [f"{lark.markup(form.answer_opening)} {text}?"]
    # A model that has begun another of its tags must be able to go on with it.
    for spelling in (form, *(each for each in form.variants if isinstance(each.arguments, JsonCall))):
        lead = _lead(spelling)
        start = lark.text_before(text, lead) if lead and not form.answer_opening else lark.markup(lead)
        alternatives.append(f"{start} {_calls(lark, spelling, use, checks_all=False)}")
    return " | ".join(alternatives)


def _lead(form: CallFormat) -> str:
    return form.opening + form.head.partition("NAME")[0]


def _trigger(form: CallFormat) -> str:
    return first if len(first := tags_in(_lead(form))[0]) > 1 else _lead(form)


def _calls(lark: Lark, form: CallFormat, use: ToolUse, *, checks_all: bool) -> str:
    """From the first call's name on."""
    lead, _, rest_of_head = form.head.partition("NAME")
    alternatives = []
    for function in use.callable:
        schema = _parameters(function) if checks_all or function.strict else {"type": "object"}
        try:
            arguments = argument_grammar(lark, form, schema, f"tool `{function.name}`")
        except RecursionError:
            message = f"The schema of tool `{function.name}` has a chain of too many references. Shorten it."
            raise FieldError("tools", message) from None
        if isinstance(form.arguments, JsonCall):
            head = quoted(f'{{"name": "{function.name}", "{form.arguments.key}": ')
            alternatives.append(f'{head} {arguments} "}}"')
        else:
            after_name = " /[0-9]{1,4}/ ".join(map(lark.markup, rest_of_head.split("ID")))
            alternatives.append(f"{quoted(function.name)} {after_name} {arguments}")
    call = f"{lark.rule(' | '.join(alternatives))} {lark.markup(form.tail)}"
    more = f"({lark.markup(form.separator + lead)} {call})*" * (use.may_call_several and not form.is_single)
    return f"{call} {more} {lark.markup(form.closing)}"


def _bare_call(lark: Lark, form: CallFormat, function: Function) -> str:
    """A call and a reply both begin with a brace, and llguidance can choose late only among schemas."""
    assert isinstance(form.arguments, JsonCall)
    parameters = _parameters(function)
    arguments = standalone(parameters, parameters)
    definitions = {"$defs": arguments.pop("$defs")} if "$defs" in arguments else {}
    fields = {"name": {"const": function.name}, form.arguments.key: arguments}
    call = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return lark.json(call | definitions, f"a call to `{function.name}`")


def _parameters(function: Function) -> Schema:
    schema: Schema = constraining_part(function.parameters or _NO_ARGUMENTS)
    if (length := len(msgspec.json.encode(schema).decode())) > MAX_GRAMMAR_CHARACTERS:
        raise too_large(length)
    return schema | {"type": "object"}
