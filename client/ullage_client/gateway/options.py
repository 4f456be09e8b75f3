"""The fields that both routes share, turned into the client's options."""

from typing import Any, cast

from ullage_client.gateway.bodies import FORWARDED_KEYS, UNSUPPORTED_FIELDS, Body, JsonObject
from ullage_client.gateway.errors import FieldError
from ullage_client.replies import Model
from ullage_client.requests import Options
from ullage_protocol.errors import InvalidFieldError
from ullage_protocol.sampling_keys import read_sampling_keys
from ullage_protocol.schemas import constraining_part


def shared_options(body: Body, model: Model) -> Options:
    # On these routes null always means unset, even for max_tokens.
    given = {name: value for name in FORWARDED_KEYS if (value := getattr(body, name)) is not None}
    try:
        for name, field in UNSUPPORTED_FIELDS.items():
            field.check(name, getattr(body, name))
        options: dict[str, Any] = {
            "model": model.name,
            "use_generation_config": True,
            **read_sampling_keys(given),
        }
    except InvalidFieldError as error:
        raise FieldError(error.field, str(error)) from None
    if body.return_token_ids:
        options["return_token_ids"] = True
    if constraint := _constraint(body):
        options["structured_outputs"] = constraint
    return cast(Options, options)


def refuse_fields(body: Body, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(body, name):
            raise FieldError(name, f"`{name}` is not supported on this route. Leave it out.")


def _constraint(body: Body) -> JsonObject | str | None:
    """OpenAI's `response_format`, vLLM's `structured_outputs`, or one of its older `guided_*` fields."""
    given: dict[str, JsonObject | str] = {
        name: value for name in ("structured_outputs", "guided_decoding") if (value := getattr(body, name))
    }
    for kind in ("json", "regex", "choice", "grammar"):
        if (source := getattr(body, f"guided_{kind}")) is not None:
            given[f"guided_{kind}"] = {kind: source}
    if (wanted := body.response_format) and wanted.type == "json_object":
        given["response_format"] = {"json_object": True}
    elif wanted and wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise FieldError("response_format", "`response_format.json_schema` is missing.")
        schema = wanted.json_schema.schema
        given["response_format"] = (
            {"json_object": True} if schema is None else {"json": constraining_part(schema)}
        )
    if len(given) > 1:
        raise FieldError(next(iter(given)), f"Give one constraint on the output, not {' and '.join(given)}.")
    return next(iter(given.values()), None)
