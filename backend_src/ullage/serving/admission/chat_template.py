"""Conversations to prompts, through the model's own chat template."""

from dataclasses import replace
from functools import partial

from ullage.messages.errors import InvalidRequestError
from ullage.messages.requests import Chat
from ullage.serving.admission.conversations.dialect import (
    PLAIN_CALLS,
    THOUGHT,
    THOUGHT_AS_PART,
    Conversation,
    Dialect,
    Message,
    find_dialect,
)
from ullage.serving.admission.conversations.escaping import Escaper
from ullage.serving.admission.conversations.fitting import fitted
from ullage.serving.admission.conversations.reading import MessageReader, as_parts
from ullage.serving.admission.conversations.render_budget import (
    allowed_seconds,
    keep_to_budget,
    render_budget,
)
from ullage.serving.tokenizer import Tokenizer

# Arguments of `apply_chat_template` itself. One of them would let a caller bring a template of their own.
_RESERVED_KWARGS = frozenset(
    {
        "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations",
        "max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors",
        "self", "tokenize", "tokenizer_kwargs", "tools", "truncation",
    }
)  # fmt: skip


def chat_template(tokenizer: Tokenizer) -> str | None:
    template: str | dict[str, str] | None = tokenizer.pretrained.chat_template
    return template.get("tool_use", template.get("default")) if isinstance(template, dict) else template


class ChatRenderer:
    """`image_marker` is the text of an image, for a model whose template takes only strings."""

    def __init__(
        self, tokenizer: Tokenizer, *, takes_images: bool = False, image_marker: str | None = None
    ) -> None:
        self._tokenizer, self._takes_images, self._image_marker = tokenizer, takes_images, image_marker
        source = chat_template(tokenizer)
        self._dialect = find_dialect(source, self._probe) if source else None
        self._escaper = Escaper(tokenizer, source or "")

    def render(self, chat: Chat, seconds: float | None = None) -> str:
        """Special tokens in the result come from the template alone: those in the messages stay text."""
        if (dialect := self._dialect) is None:
            raise InvalidRequestError(
                "This model has no chat template, so it takes no messages. Send a prompt."
            )
        if not chat.messages:
            raise InvalidRequestError("messages is empty. Send at least one.")
        if reserved := sorted(_RESERVED_KWARGS & chat.chat_template_kwargs.keys()):
            raise InvalidRequestError(f"chat_template_kwargs may not set {', '.join(reserved)}.")
        if chat.spell_out_tools:
            dialect = replace(
                dialect,
                tools_variable=None,
                writes_calls=False,
                call_example=None,
                parsed_calls=PLAIN_CALLS,
                writes_ids=False,
                writes_text_after_results=False,
                takes_object_arguments=True,
                takes_text_arguments=False,
                names_calls_by_id=False,
            )
        with render_budget(seconds or allowed_seconds(len(chat.messages))):
            marked = self._escaper.marked(self._read(chat, dialect))
            render, finish = partial(self._render, dialect), partial(self._escaper.prompt, marked)
            try:
                return fitted(marked.conversation, dialect, render, finish)
            except InvalidRequestError as error:  # a template may quote a message
                raise InvalidRequestError(str(error).replace(marked.mark, "")) from None

    def _read(self, chat: Chat, dialect: Dialect) -> Conversation:
        reader = MessageReader(dialect, takes_images=self._takes_images)
        messages = [reader.read(f"messages[{index}]", message) for index, message in enumerate(chat.messages)]
        opens_reply = chat.add_generation_prompt and not chat.continue_final_message
        variables = chat.chat_template_kwargs | {"add_generation_prompt": opens_reply}
        return Conversation(messages, chat.tools, chat.continue_final_message, variables)

    def _probe(self, dialect: Dialect, conversation: Conversation) -> str:
        try:
            return self._render(dialect, conversation)
        except InvalidRequestError:
            return ""

    def _render(self, dialect: Dialect, conversation: Conversation) -> str:
        """As `apply_chat_template`, which drops the null `content` that DeepSeek's templates test for."""
        from transformers.utils.chat_template_utils import render_jinja_template

        pretrained, tools, variables = self._tokenizer.pretrained, conversation.tools, conversation.variables
        messages = [self._in_dialect(message, dialect) for message in conversation.messages]
        try:
            if tools and (name := dialect.tools_variable) not in (None, "tools"):
                variables = variables | {str(name): [*(variables.get(str(name)) or ()), *tools]}
            template = pretrained.get_chat_template(None, tools)
            keep_to_budget(template)
            texts, _ = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=template,
                continue_final_message=conversation.is_continued,
                **pretrained.special_tokens_map | variables,
            )
        except Exception as error:  # a template is a program, and raises what it likes about its input
            # Python's own words for a value of the wrong type do not say which value it is.
            names = sorted(variables.keys() - _RESERVED_KWARGS) if isinstance(error, TypeError) else ()
            suspects = f", or the value of {' or '.join(names):.200}" if names else ""
            raise InvalidRequestError(
                f"The model's chat template refused these messages{suspects}: {error!s:.300}"
            ) from error
        return str(texts[0])

    def _in_dialect(self, message: Message, dialect: Dialect) -> Message:
        content, message = message["content"], dict(message)
        if self._image_marker:
            content = "".join(part.get("text", self._image_marker) for part in as_parts(content))
        if dialect.needs_parts:
            content = as_parts(content)
        if THOUGHT in message and dialect.thought_place != THOUGHT_AS_PART:
            message[dialect.thought_place] = message[THOUGHT]
        elif message.get(THOUGHT):
            content = [{"type": "thinking", "thinking": message.pop(THOUGHT)}, *as_parts(content)]
        is_null = dialect.needs_null_beside_calls and "tool_calls" in message and not content
        return message | {"content": None if is_null else content}
