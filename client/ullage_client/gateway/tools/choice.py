"""Which of a request's tools the model sees, which it may call, and whether it must."""

from msgspec import Struct

from ullage_client.gateway.bodies import AllowedToolsChoice, Function, Tool, ToolChoice
from ullage_client.gateway.errors import FieldError


class ToolUse(Struct, frozen=True, kw_only=True):
    shown: list[Function] = []
    callable: list[Function] = []
    is_forced: bool = False
    may_call_several: bool = True

    @property
    def is_narrowed(self) -> bool:
        return len(self.callable) < len(self.shown)

    @property
    def needs_grammar(self) -> bool:
        return self.is_forced or self.is_narrowed or any(function.strict for function in self.callable)


def choose_tools(tools: list[Tool], choice: ToolChoice | None, *, parallel: bool) -> ToolUse:
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise FieldError("tools", "Two of `tools` have the same name.")
    match choice:
        case Tool():
            named, mode, parallel = [choice], "required", False
        case AllowedToolsChoice(allowed):
            named, mode = allowed.tools, allowed.mode
        case _:
            named, mode = tools, choice or "auto"
    names = dict.fromkeys(tool.function.name for tool in named)
    if names.keys() - functions.keys() or (mode == "required" and not names):
        raise FieldError("tool_choice", "`tool_choice` asks for a tool that is not in `tools`.")
    if mode == "none" or not names:
        return ToolUse()
    return ToolUse(
        shown=[functions[name] for name in (names if isinstance(choice, Tool) else functions)],
        callable=[functions[name] for name in names],
        is_forced=mode == "required",
        may_call_several=parallel,
    )
