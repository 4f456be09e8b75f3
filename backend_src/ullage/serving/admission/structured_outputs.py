"""Turns a request's structured-output option into a grammar that is known to compile."""

from collections import OrderedDict
from threading import Lock

from llguidance import LLMatcher

from ullage.config.limits import MIB
from ullage.grammars.matchers import Grammars, parser_limits
from ullage.grammars.refusals import plain_reason
from ullage.grammars.translation import CompileResult, field_name
from ullage.messages.errors import InvalidRequestError
from ullage.messages.plan import format_bytes
from ullage.serving.admission.grammar_sandbox import CompileLimits, Sandbox
from ullage_protocol.value_types import StructuredOutput

_FULL_LIMITS = CompileLimits(cpu_seconds=0.5, memory_bytes=96 * MIB)
_QUICK_LIMITS = CompileLimits(cpu_seconds=0.05, memory_bytes=16 * MIB)
_CACHED_RESULTS = 64


class GrammarCompiler:
    """Safe on any thread. It keeps its latest results, which are text and never change."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._results: OrderedDict[StructuredOutput, CompileResult] = OrderedDict()
        self._results_lock = Lock()
        self._quick_sandbox, self._full_sandbox = Sandbox(_QUICK_LIMITS), Sandbox(_FULL_LIMITS)

    def check_supported(self, field: str) -> None:
        if self._grammars.tokenizer is None:
            raise InvalidRequestError(f"This model takes no {field}: {self._grammars.unsupported_reason}.")

    def known(self, structure: StructuredOutput) -> str | None:
        """The outcome of `compile`, if that needs no work."""
        self.check_supported(field_name(structure))
        return _grammar_in(self._recall(structure))

    def try_quickly(self, structure: StructuredOutput) -> str | None:
        """The outcome of `compile`, if it comes within limits that only a small grammar meets."""
        return self.known(structure) or _grammar_in(self._learn(structure, self._quick_sandbox))

    def compile(self, structure: StructuredOutput) -> str:
        if grammar := self.known(structure) or _grammar_in(self._learn(structure, self._full_sandbox)):
            return grammar
        raise InvalidRequestError(
            f"{field_name(structure)} is too complex: it must compile in {_FULL_LIMITS.cpu_seconds:g} s of "
            f"CPU and {format_bytes(_FULL_LIMITS.memory_bytes)}, without chains of hundreds of references. "
            "Simplify it."
        )

    def close(self) -> None:
        """Call it when no other thread is compiling."""
        self._quick_sandbox.close()
        self._full_sandbox.close()

    def _recall(self, structure: StructuredOutput) -> CompileResult | None:
        with self._results_lock:
            if structure in self._results:
                self._results.move_to_end(structure)
            return self._results.get(structure)

    def _learn(self, structure: StructuredOutput, sandbox: Sandbox) -> CompileResult | None:
        """A check that was killed leaves no result to keep: the reason may not have been the grammar's."""
        if (result := sandbox.check(structure)) is None:
            return None
        # Only Lark can name special tokens, which only the model's own tokenizer knows.
        if structure.kind == "grammar" and result.grammar:
            error = LLMatcher.validate_grammar(
                result.grammar, self._grammars.tokenizer, limits=parser_limits()
            )
            if error:
                result = CompileResult(
                    problem=f"{field_name(structure)} does not compile: {plain_reason(error)}."
                )
        with self._results_lock:
            self._results[structure] = result
            if len(self._results) > _CACHED_RESULTS:
                self._results.popitem(last=False)
        return result


def _grammar_in(result: CompileResult | None) -> str | None:
    if result and result.problem:
        raise InvalidRequestError(result.problem)
    return result.grammar if result else None
