"""Chat templates for models whose publishers build the prompt in code."""

CHATML = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}"
    "{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_NEWEST_TEKKEN = 13
_CHECK_CALL_ID = (
    "{% if call.id | length != 9 or not call.id.isalnum() %}"
    "{{ raise_exception('The id of a call must be nine letters or digits.') }}{% endif %}"
)


def tekken_template(version: int, *, thinks: bool) -> str | None:
    """Mistral's layout. It holds only this version's marks, since a call's format is found from them."""
    if version > _NEWEST_TEKKEN:
        return None
    if version >= 7:
        system, preface = "[SYSTEM_PROMPT]{{ turn.content }}[/SYSTEM_PROMPT]", ""
    else:
        system = ""
        preface = (
            "{% for said in messages if said.role == 'system' %}{{ said.content + '\\n\\n' }}{% endfor %}"
        )
    thought = "{% if turn.reasoning_content %}[THINK]{{ turn.reasoning_content }}[/THINK]{% endif %}"
    return (
        "{% set asked = namespace(places=[]) %}"
        "{% for turn in messages %}"
        "{% if turn.role == 'user' %}{% set asked.places = asked.places + [loop.index0] %}{% endif %}"
        "{% endfor %}"
        "{{ bos_token }}{% for turn in messages %}"
        "{% if turn.role == 'system' %}" + system + "{% elif turn.role == 'user' %}"
        "{% if tools and loop.index0 == asked.places | " + ("first" if version >= 13 else "last") + " %}"
        "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"
        "{% endif %}"
        "[INST]{% if loop.index0 == asked.places | last %}" + preface + "{% endif %}{{ turn.content }}[/INST]"
        "{% elif turn.role == 'assistant' %}" + (thought if thinks else "") + "{{ turn.content }}"
        "{% if turn.tool_calls %}" + _tekken_calls(version) + "{% endif %}{{ eos_token }}"
        "{% elif turn.role == 'tool' %}[TOOL_RESULTS]" + _tekken_result(version) + "[/TOOL_RESULTS]"
        "{% endif %}{% endfor %}"
    )  # fmt: skip


def _tekken_calls(version: int) -> str:
    if version >= 11:
        call_id = "" if version >= 13 else _CHECK_CALL_ID + "[CALL_ID]{{ call.id }}"
        return (
            "{% for call in turn.tool_calls %}[TOOL_CALLS]{{ call.function.name }}"
            + call_id
            + "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"
        )
    return (
        "[TOOL_CALLS][{% for call in turn.tool_calls %}" + _CHECK_CALL_ID + "{{ '' if loop.first else ', ' }}"
        "{{ {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson }}"
        "{% endfor %}]"
    )


def _tekken_result(version: int) -> str:
    if version >= 13:
        return "{{ turn.content }}"
    if version >= 7:
        return "{{ turn.tool_call_id }}[TOOL_CONTENT]{{ turn.content }}"
    return "{{ {'content': turn.content, 'call_id': turn.tool_call_id} | tojson }}"
