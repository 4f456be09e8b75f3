"""Finds the mildest repairs with which a template takes a conversation and leaves nothing out."""

from collections.abc import Callable, Collection
from functools import partial

from ullage.messages.errors import InvalidRequestError
from ullage.serving.admission.conversations import call_repairs as calls
from ullage.serving.admission.conversations import tool_repairs as tools
from ullage.serving.admission.conversations import turn_repairs as turns
from ullage.serving.admission.conversations.dialect import Conversation, Dialect
from ullage.serving.admission.conversations.render_budget import has_time_to_search
from ullage.serving.admission.conversations.sketch import Sketch

MAX_REPAIRED_TURNS = 8192  # messages and calls

Repair = Callable[[Conversation, Dialect], Conversation]
Render = Callable[[Conversation], str]  # raises an InvalidRequestError if the template refuses

# In the order in which they are applied: a repair may leave work for a later one.
_REPAIRS: tuple[Repair, ...] = (
    turns.unknown_roles_as_user,
    turns.unusual_roles_as_user,
    tools.complete_tools,
    tools.defaults_as_text,
    tools.schemas_as_descriptions,
    calls.result_images_to_user,
    calls.order_results,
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
    calls.latest_text_into_thought,
    calls.text_before_calls,
    calls.text_into_thought,
    turns.answer_before_user,
    turns.one_answer_between_users,
)


def fitted(
    conversation: Conversation, dialect: Dialect, render: Render, finish: Callable[[Render], str]
) -> str:
    """The prompt that `finish` makes, with a `Render` that repairs what it is given.

    If no repairs make the conversation whole, the template has it as it is, and leaves out what it likes.
    """
    needed = _needed(conversation, dialect) if dialect.writes_messages else []
    is_short = conversation.turn_count <= MAX_REPAIRED_TURNS
    found = _search(conversation, dialect, render, needed) if is_short and dialect.writes_messages else needed

    def render_with(repairs: Collection[Repair], given: Conversation) -> str:
        return render(_repaired(given, dialect, repairs))

    refusals = []
    for repairs in dict.fromkeys(map(frozenset, (found, needed, ()))):
        try:
            return finish(partial(render_with, repairs))
        except InvalidRequestError as error:
            refusals.append(str(error))
    if is_short:
        raise InvalidRequestError(refusals[0])
    raise InvalidRequestError(
        f"{refusals[0]} There are {conversation.turn_count} messages and calls, and at most "
        f"{MAX_REPAIRED_TURNS} can be rearranged to suit it. Send fewer."
    )


def _search(
    conversation: Conversation, dialect: Dialect, render: Render, needed: list[Repair]
) -> list[Repair]:
    """Adds repairs to those needed until the sketch is whole, and then takes away those that it can."""
    sketch = Sketch(conversation)

    def is_whole(tried: Conversation) -> bool:
        try:
            return sketch.is_whole_in(render(tried))
        except InvalidRequestError:
            return False

    tried = _repaired(sketch.conversation, dialect, needed)
    if is_whole(tried):
        return needed
    added: list[Repair] = []
    for repair in (repair for repair in _mildest_first(dialect) if repair not in needed):
        if not has_time_to_search():
            return needed
        added.append(repair)
        previous, tried = tried, _repaired(sketch.conversation, dialect, [*needed, *added])
        if tried != previous and is_whole(tried):
            break
    else:
        return needed
    for repair in reversed(added[:-1]):
        if not has_time_to_search():
            break
        fewer = [each for each in added if each is not repair]
        milder = _repaired(sketch.conversation, dialect, [*needed, *fewer])
        if milder == tried or is_whole(milder):
            added, tried = fewer, milder
    return [*needed, *added]


def _needed(conversation: Conversation, dialect: Dialect) -> list[Repair]:
    """The repairs that the dialect is known to need."""
    has_calls = any("tool_calls" in message for message in conversation.messages)
    misplaces_text = has_calls and dialect.writes_text_after_results
    has_no_tools = dialect.tools_variable is None
    needs: dict[Repair, bool] = {
        calls.result_images_to_user: any(isinstance(each["content"], list) for each in conversation.messages),
        calls.order_results: has_calls and not dialect.writes_ids,
        calls.text_before_calls: misplaces_text and dialect.opens_turn_for_calls,
        calls.latest_text_into_thought: misplaces_text and not dialect.opens_turn_for_calls,
        calls.spell_out_tools: has_no_tools and dialect.can_spell_out_tools,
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
        turns.unknown_roles_as_user,
        tools.complete_tools,
        tools.defaults_as_text,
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
        turns.unusual_roles_as_user,
        tools.schemas_as_descriptions,
        calls.spell_out_results,
        *([calls.spell_out_tools] if dialect.can_spell_out_tools else []),
        calls.spell_out_calls,
    ]


def _repaired(conversation: Conversation, dialect: Dialect, repairs: Collection[Repair]) -> Conversation:
    for repair in _REPAIRS:
        if repair in repairs:
            conversation = repair(conversation, dialect)
    return conversation
