"""What a model's description says about its replies."""

from msgspec import Struct
from msgspec.structs import replace

from ullage_protocol.replies.call_formats import CALL_FORMATS, CallFormat

# A request parameter. With it, `num_output_tokens` goes on with how many of each sample's are in a thought.
# A new tensor would be missing from a stored `config.pbtxt`.
COUNT_REASONING_PARAMETER = "count_reasoning_tokens"


class ReplyFormat(Struct, frozen=True, kw_only=True):
    thoughts: str | None = None  # a key of `THOUGHT_FORMATS`
    splits_thoughts: bool = False  # if not, a thought stays in a chat reply's content
    calls: str = "hermes"  # a key of `CALL_FORMATS`
    special_tokens: dict[str, int] = {}  # those in the markup of either, with their ids
    is_asked_for_hermes: bool = False  # its template has no known format, so a prompt describes that one

    @property
    def call_format(self) -> CallFormat:
        form, hermes = CALL_FORMATS[self.calls], CALL_FORMATS["hermes"]
        may_write_either = self.is_asked_for_hermes and form is not hermes
        return replace(form, variants=(*form.variants, hermes)) if may_write_either else form
