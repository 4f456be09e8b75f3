"""Lets one routine serve every tile height and every storage format, with no branch in its loops."""

import hashlib
from typing import Annotated, Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, lower_getattr_generic, models, register_model, unbox

from ullage_kernels.cpu.language.pointers import I64, primitive

Constants = Annotated[Any, "constants"]
"""A job's field that stands for the dataclass for which the kernel was compiled."""


class _Constant(types.Type):
    """A number that is part of its type. Numba's own literals decay when passed to a routine."""

    def __init__(self, value: int) -> None:
        self.literal_value = value
        super().__init__(f"Constant({value})")


register_model(_Constant)(models.OpaqueModel)


@primitive
def with_constant(typing: Any, function: Any, value: Any, highest: Any, arguments: Any) -> Any:
    """Call `function(value, *arguments)`, compiled once for each value from 1 to the constant `highest`."""
    variants = {
        number: typing.resolve_function_type(function, (_Constant(number), *arguments), {})
        for number in range(1, highest.literal_value + 1)
    }

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for number, variant in variants.items():
            with builder.if_then(builder.icmp_signed("==", args[1], I64(number))):
                values = [context.get_dummy_value(), *cgutils.unpack_tuple(builder, args[3])]
                context.get_function(function, variant)(builder, values)

    return types.none(function, types.int64, highest, arguments), emit


@primitive
def as_number(_: Any, constant: Any) -> Any:
    """A constant from `with_constant` as an ordinary number."""
    return types.int64(constant), lambda *_: I64(constant.literal_value)


@primitive
def constant(_: Any, number: Any) -> Any:
    """A literal as a constant, which a routine can be given as the size of a tile."""
    if isinstance(number, types.IntegerLiteral):
        return _Constant(number.literal_value)(number), lambda context, *_: context.get_dummy_value()
    return None


@primitive
def chosen(_: Any, flag: Any, if_set: Any, otherwise: Any) -> Any:
    """One of two routines, by an attribute of `Constants`. The other is not compiled."""
    routine = if_set if flag.literal_value else otherwise
    return routine(flag, if_set, otherwise), lambda context, *_: context.get_dummy_value()


class ConstantsType(types.Type):
    """A frozen dataclass that is known at compilation. Its integer and boolean attributes are literals."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Constants({digest_of(value)})")


def digest_of(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


register_model(ConstantsType)(models.OpaqueModel)
unbox(ConstantsType)(lambda _, __, boxing: NativeValue(boxing.context.get_dummy_value()))


@infer_getattr
class _ConstantsAttributes(AttributeTemplate):
    key = ConstantsType

    def generic_resolve(self, constants: ConstantsType, name: str) -> Any:
        return types.literal(int(getattr(constants.value, name)))


@lower_getattr_generic(ConstantsType)
def _attribute(context: Any, builder: Any, constants: ConstantsType, _: Any, name: str) -> Any:
    return I64(int(getattr(constants.value, name)))
