"""A reply that always parses.  Usage: python examples/openai_structured.py [HOST:PORT]"""

import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:9000"
client = OpenAI(base_url=f"http://{address}/v1", api_key="unused")
completion = client.chat.completions.parse(
    model="llm",
    messages=[{"role": "user", "content": "Describe the capital of France in JSON."}],
    response_format=City,
    temperature=0,
    max_tokens=64,
)
print(repr(completion.choices[0].message.parsed))
