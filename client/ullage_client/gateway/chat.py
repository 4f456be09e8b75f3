"""`/v1/chat/completions`: conversations, thoughts, tools, and logprobs in the chat shape."""

import re
import secrets
from collections.abc import Sequence

import msgspec

from ullage_client.gateway.bodies import ChatBody, JsonObject, Tool
from ullage_client.gateway.chat_logprobs import ContentLogprobs
from ullage_client.gateway.conversation import read_conversation
from ullage_client.gateway.errors import FieldError
from ullage_client.gateway.options import refuse_fields, shared_options
from ullage_client.gateway.replies.call_parser import CallPiece
from ullage_client.gateway.replies.reply_parser import Expectations, ReplyDelta, ReplyParser
from ullage_client.gateway.tools.call_grammar import call_grammar
from ullage_client.gateway.tools.choice import ToolUse, choose_tools
from ullage_client.gateway.tools.schema_shapes import tool_schemas
from ullage_client.replies import Model, Reply, Sample
from ullage_client.requests import Chat, Prompt

_READS_THINKING = re.compile(r"\b(?:if|not|and) thinking\b")


class _ParsedChat(Chat, frozen=True, omit_defaults=True):
    """Asks the server for a reply whose calls can be found."""

    keep_special_tokens: Sequence[str] = ()
    spell_out_tools: bool = False


class _Choice(msgspec.Struct):
    """The state of one choice, from its first response to its last."""

    parser: ReplyParser
    logprobs: ContentLogprobs


class ChatHandler:
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    keeps_output = True

    def __init__(self, body: ChatBody, model: Model) -> None:
        refuse_fields(body, ("echo", "prompt_logprobs"))
        if body.top_logprobs and not body.logprobs:
            raise FieldError("top_logprobs", "`top_logprobs` needs `logprobs` to be true.")
        if (body.top_logprobs or 0) < 0:
            raise FieldError("top_logprobs", f"`top_logprobs` is {body.top_logprobs}, but must be 0 or more.")
        self._body = body
        self._model = model
        self._shows_reasoning = model.reply_format.splits_thoughts and body.include_reasoning is not False
        self._streamed: dict[int, _Choice] = {}
        use = choose_tools(body.tools or [], body.tool_choice, parallel=body.parallel_tool_calls is not False)

        self.options = shared_options(body, model)
        self.options.setdefault("max_tokens", None)
        if body.logprobs:
            self.options["logprobs"] = body.top_logprobs or 0
        self._expected = Expectations(
            tools=tool_schemas({function.name: function.parameters or {} for function in use.callable}),
            must_call=use.is_forced,
            may_call_several=use.may_call_several,
            answers_in_json=bool(self.options.get("structured_outputs")) and not use.is_forced,
            has_stops=bool(self.options.get("stop") or self.options.get("stop_token_ids")),
        )
        if use.callable:
            self._constrain_calls(use)
        conversation, self.options["images"] = read_conversation(body.messages)
        self.prompts: Sequence[Prompt] = [self._chat(conversation, use)]

    def full_choice(self, index: int, sample: Sample, reply: Reply) -> JsonObject:
        choice = self._new_choice(reply)
        new, token_fields = _read(choice, sample)
        content = "".join(piece.text for piece in new.content)
        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if self._shows_reasoning:
            message["reasoning"] = new.thought or None
        if calls := [piece for piece in new.calls if piece.index < choice.parser.whole_call_count]:
            message |= {"content": content or None, "tool_calls": [_call(piece) for piece in calls]}
        return {"index": index, "message": message, "finish_reason": new.ending, **token_fields}

    def streamed_choices(self, index: int, sample: Sample, reply: Reply) -> list[JsonObject]:
        choices = []
        if index not in self._streamed:
            self._streamed[index] = self._new_choice(reply)
            choices.append(_bare_choice(index, {"role": "assistant", "content": ""}))
        new, token_fields = _read(self._streamed[index], sample)
        if new.thought and self._shows_reasoning:
            choices.append(_bare_choice(index, {"reasoning": new.thought}))
        content = "".join(piece.text for piece in new.content)
        delta: JsonObject = {"content": content} if content else {}
        if new.calls:
            delta["tool_calls"] = [{"index": piece.index, **_call(piece)} for piece in new.calls]
        if delta or sample.logprobs or sample.token_ids:
            choices.append(_bare_choice(index, delta) | token_fields)
        if new.ending:
            del self._streamed[index]
            choices.append(_bare_choice(index, {}) | {"finish_reason": new.ending})
        return choices

    def _chat(self, conversation: list[JsonObject], use: ToolUse) -> Chat:
        body = self._body
        shown = [Tool(msgspec.structs.replace(function, strict=None)) for function in use.shown]
        continues = bool(body.continue_final_message)
        adds_prompt = not continues if body.add_generation_prompt is None else body.add_generation_prompt
        form = self._model.reply_format
        tags = tuple(form.special_tokens) if shown else ()
        spells_out = bool(shown) and form.is_asked_for_hermes and form.calls == "hermes"
        kwargs = body.chat_template_kwargs or {}
        if "enable_thinking" in kwargs and _READS_THINKING.search(self._model.chat_template or ""):
            kwargs = {"thinking": kwargs["enable_thinking"]} | kwargs  # DeepSeek's, Kimi's and Granite's name
        tools = msgspec.to_builtins(shown) or None
        return _ParsedChat(conversation, tools, adds_prompt, continues, kwargs, tags, spells_out)

    def _constrain_calls(self, use: ToolUse) -> None:
        body = self._body
        constraint = self.options.get("structured_outputs")
        if constraint and not (body.response_format and body.response_format.type != "text"):
            raise FieldError("tools", "With `tools`, the only constraint on the output is `response_format`.")
        if use.needs_grammar or constraint:
            or_json = constraint.get("json", {"type": "object"}) if constraint else None
            if grammar := call_grammar(self._model.reply_format, use, or_json):
                self.options["structured_outputs"] = {"grammar": grammar}

    def _new_choice(self, reply: Reply) -> _Choice:
        state = (reply.prompt and reply.prompt.thought) or "undecided"
        parser = ReplyParser(self._model.reply_format, state, self._expected)
        return _Choice(parser, ContentLogprobs(self._body.top_logprobs or 0))


def _read(choice: _Choice, sample: Sample) -> tuple[ReplyDelta, JsonObject]:
    new = choice.parser.read(sample.text, sample.finish_reason)
    fields: JsonObject = {"logprobs": None}
    if sample.logprobs is not None:
        settled_length, last = choice.parser.settled_length, new.ending is not None
        entries = choice.logprobs.entries(sample.logprobs, new.content, settled_length, last=last)
        fields["logprobs"] = {"content": entries, "refusal": None}
    if sample.token_ids is not None:
        fields["token_ids"] = sample.token_ids
    return new, fields


def _bare_choice(index: int, delta: JsonObject) -> JsonObject:
    return {"index": index, "delta": delta, "finish_reason": None, "logprobs": None}


def _call(piece: CallPiece) -> JsonObject:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
