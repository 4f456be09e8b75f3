"""The values of the settings `reasoning_parser` and `tool_call_parser`. All but `auto` are vLLM's."""

from typing import Literal

ReasoningParser = Literal[
    "auto",
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "kimi_k2",
    "mimo",
    "minimax_m2",
    "mistral",
    "nemotron_v3",
    "olmo3",
    "openai_gptoss",
    "qwen3",
]

ToolCallParser = Literal[
    "auto",
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "granite4",
    "hermes",
    "internlm",
    "kimi_k2",
    "llama3_json",
    "minimax_m2",
    "mistral",
    "nemotron_json",
    "olmo3",
    "openai",
    "qwen3_coder",
    "qwen3_xml",
]
