"""Chat templates in the manner of published ones. Each has the habits of its kind, and a short output."""

_END = "{% if add_generation_prompt %}<A>{% endif %}"
_LIST = "{% if tools %}<T>{{ tools | join(',', 'function.name') }}{% endif %}"
_IN_TURN = (
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Take turns.') }}{% endif %}"
)

TEMPLATES = {
    # Writes any role, and knows no tools.
    "chatml": "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}" + _END,
    # No system role, no tool role, and turns must alternate.
    "gemma2": (
        "{% for m in messages %}"
        + _IN_TURN + "<{{ m.role[0] | upper }}>{{ m.content | trim }}{% endfor %}" + _END
    ),
    # One call in a turn, and no text beside it.
    "llama3": (
        _LIST + "{% for m in messages %}{% if 'tool_calls' in m %}"
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call.') }}{% endif %}"
        "<C>{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"
        "{% else %}<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}" + _END
    ),
    # Only turns without calls alternate, ids have nine characters, and the system goes into a last user turn.
    "mistral": (
        _LIST + "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
        "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
        + _IN_TURN + "{% endfor %}"
        "{% for m in rest %}{% set is_last = loop.last %}{% for c in m.tool_calls or [] %}"
        "{% if c.id | length != 9 %}{{ raise_exception('Nine.') }}{% endif %}"
        "<C {{ c.id }}>{{ c.function.name }}{{ c.function.arguments | tojson }}{% else %}"
        "{% if m.role == 'tool' %}<R {{ m.tool_call_id }}>{% else %}<{{ m.role[0] | upper }}>{% endif %}"
        "{% if is_last and m.role == 'user' and rest != messages %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}{% endfor %}{% endfor %}"
    ),
    # A system message only at the start, a user somewhere, and arguments key by key.
    "qwen3_5": (
        _LIST + "{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('Ask.') }}"
        "{% endif %}{% for m in messages %}"
        "{% if m.role not in ['user', 'assistant', 'tool'] and (m.role != 'system' or not loop.first) %}"
        "{{ raise_exception('Not that role here.') }}{% endif %}<{{ m.role }}>"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
        "{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image>' if p.type == 'image' }}"
        "{% endfor %}{% endif %}{% for c in m.tool_calls or [] %}<C>{{ c.function.name }}"
        "{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}"
        "{% endfor %}{% endfor %}" + _END
    ),
    # Leaves out later instructions and calls without a word, and needs each tool described.
    "gpt_oss": (
        "{% for t in tools or [] %}{{ '<T>' + t.function.name + ' ' + t.function.description }}{% endfor %}"
        "{% for m in messages %}{% if m.role in ['system', 'developer'] %}"
        "{% if loop.first %}<D>{{ m.content }}{% endif %}{% elif m.tool_calls %}"
        "{% if m.content and m.thinking %}{{ raise_exception('One or the other.') }}{% endif %}"
        "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}"
        "{% if not later | rejectattr('tool_calls') | list %}"
        "({{ m.content or m.thinking }}){% endif %}"
        "<C>{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"
        "{% else %}<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}" + _END
    ),
    # Lists no tools, adds arguments to a string, and sees calls only where the content is null.
    "deepseek": (
        "{% for m in messages %}{% if m.role == 'assistant' %}<A>{% if m.content is none %}"
        "{% for c in m.tool_calls %}{{ '<C ' + c.type + '>' + c.function.name + c.function.arguments }}"
        "{% endfor %}{% else %}{{ m.content + '' }}{% endif %}<end>"
        "{% else %}<{{ m.role }}>{{ m.content }}{% endif %}"
        "{% endfor %}" + _END
    ),
    # A call's id stands for its name, and arguments may have either form.
    "kimi": (
        _LIST + "{% for m in messages %}<{{ m.name or m.role }}>{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<C>{{ c.id }}"
        "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}" + _END
    ),
    # Has its own name for tools, and writes results but no calls.
    "smollm3": (
        _LIST.replace("tools", "xml_tools")
        + "{% for m in messages if m.role != 'system' or m == messages[0] %}"
        "<{{ 'user' if m.role == 'tool' else m.role }}>{{ m.content }}{% endfor %}" + _END
    ),
    # Asks for calls after a tag of its own, and writes none.
    "granite": (
        _LIST + "{% if tools %}Use <|tool_call|>.{% endif %}{# <|start_of_role|> #}"
        "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}" + _END
    ),
    # Reads content only as parts.
    "smolvlm": (
        "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image>' if p.type == 'image' }}{% endfor %}{% endfor %}" + _END
    ),
}  # fmt: skip
