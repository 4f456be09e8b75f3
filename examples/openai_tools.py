"""Have the model call a function, then use its result.  Usage: python examples/openai_tools.py [HOST:PORT]"""

import json
import sys

from openai import OpenAI

CELSIUS = {"Paris": 18, "Cairo": 31}
TOOL = {
    "type": "function",
    "function": {
        "name": "get_temperature",
        "description": "The temperature in a city now, in Celsius",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": list(CELSIUS)}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:9000"
client = OpenAI(base_url=f"http://{address}/v1", api_key="unused")
settings = {"model": "llm", "tools": [TOOL], "temperature": 0, "max_tokens": 48}
messages = [{"role": "user", "content": "How warm is it in Paris?"}]

completion = client.chat.completions.create(
    messages=messages, tool_choice="required", parallel_tool_calls=False, **settings
)
call = completion.choices[0].message.tool_calls[0]
print(call.function.name, call.function.arguments)

result = f"{CELSIUS[json.loads(call.function.arguments)['city']]} degrees Celsius"
messages += [completion.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": result}]
print(
    client.chat.completions.create(messages=messages, tool_choice="none", **settings)
    .choices[0]
    .message.content
)
