"""Finds the mildest repairs with which a template takes a conversation and leaves nothing out."""

from collections.abc import Callable, Collection

from ullage.messages.errors import InvalidRequestError
from ullage.serving.admission.conversations import call_repairs as calls
from ullage.serving.admission.conversations import turn_repairs as turns
from ullage.serving.admission.conversations.dialect import Conversation, Dialect
from ullage.serving.admission.conversations.sketch import Sketch

MAX_REPAIRED_TURNS = 8192  # messages and calls. The search renders a sketch up to twice for each repair

Repair = Callable[[Conversation, Dialect], Conversation]

# In the order in which they are applied: a repair may leave work for a later one.
_REPAIRS: tuple[Repair, ...] = (
    calls.complete_tools,
    calls.spell_out_tools,
    calls.spell_out_calls,
    calls.spell_out_results,
    calls.wrap_text_arguments,
    calls.link_results,
    calls.name_results,
    calls.shorten_ids,
    calls.name_ids,
    turns.one_system_message,
    turns.system_as_user,
    turns.user_first,
    turns.merge_neighbours,
    calls.one_call_in_a_turn,
    calls.text_before_calls,
    calls.text_into_thought,
    turns.answer_before_user,
    turns.one_answer_between_users,
)


def fitted(
    conversation: Conversation, dialect: Dialect, render: Callable[[Conversation], str]
) -> Conversation:
    """`render` raises an InvalidRequestError for a conversation that the template refuses."""
    if not dialect.writes_messages:
        return conversation
    sketch = Sketch(conversation)

    def refusal(tried: Conversation) -> str | None:
        try:
            field = sketch.left_out(render(tried))
        except InvalidRequestError as error:
            return str(error)
        return field and f"The model's chat template would leave out {field}. Remove it, or change its role."

    chosen = _needed(conversation, dialect)
    tried = _repaired(sketch.conversation, dialect, chosen)
    if (first_refusal := refusal(tried)) is None:
        return _repaired(conversation, dialect, chosen)
    if conversation.turn_count > MAX_REPAIRED_TURNS:
        raise InvalidRequestError(
            f"{first_refusal} There are {conversation.turn_count} messages and calls, and at most "
            f"{MAX_REPAIRED_TURNS} can be rearranged to suit it. Send fewer."
        )

    added: list[Repair] = []
    for repair in (repair for repair in _mildest_first(dialect) if repair not in chosen):
        added.append(repair)
        previous, tried = tried, _repaired(sketch.conversation, dialect, [*chosen, *added])
        if tried != previous and refusal(tried) is None:
            break
    else:
        raise InvalidRequestError(first_refusal)
    for repair in reversed(added[:-1]):
        fewer = [each for each in added if each is not repair]
        milder = _repaired(sketch.conversation, dialect, [*chosen, *fewer])
        if milder == tried or refusal(milder) is None:
            added, tried = fewer, milder
    return _repaired(conversation, dialect, [*chosen, *added])


def _needed(conversation: Conversation, dialect: Dialect) -> list[Repair]:
    """The repairs that the dialect is known to need."""
    has_calls = any("tool_calls" in message for message in conversation.messages)
    has_no_tools = dialect.tools_variable is None
    needs: dict[Repair, bool] = {
        calls.spell_out_tools: has_no_tools,
        calls.spell_out_calls: has_calls and not dialect.writes_calls,
        # A template that knows no tools may still write any role that it is given, which its model never saw.
        calls.spell_out_results: has_calls and not dialect.writes_calls and has_no_tools,
        calls.name_ids: has_calls and dialect.names_calls_by_id,
        calls.one_call_in_a_turn: has_calls and not dialect.writes_several_calls,
    }
    return [repair for repair, is_needed in needs.items() if is_needed]


def _mildest_first(dialect: Dialect) -> list[Repair]:
    """With all of them, a conversation is plain text from a user and an assistant in turn."""
    for_text = [] if dialect.writes_text_beside_calls else [calls.text_into_thought, calls.text_before_calls]
    return [
        calls.complete_tools,
        calls.link_results,
        calls.name_results,
        calls.shorten_ids,
        calls.wrap_text_arguments,
        turns.one_system_message,
        turns.merge_neighbours,
        turns.user_first,
        *for_text,
        turns.answer_before_user,
        *([turns.one_answer_between_users] if for_text else []),
        turns.system_as_user,
        calls.spell_out_results,
        calls.spell_out_tools,
        calls.spell_out_calls,
    ]


def _repaired(conversation: Conversation, dialect: Dialect, repairs: Collection[Repair]) -> Conversation:
    for repair in _REPAIRS:
        if repair in repairs:
            conversation = repair(conversation, dialect)
    return conversation
