"""Exact dot products of bytes, four to a 32-bit lane, by the best instructions that the target has."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from ullage_kernels.cpu.language import target
from ullage_kernels.cpu.language.pointers import I8, I16, I32, I64, call_llvm, primitive
from ullage_kernels.cpu.language.tiles import concatenated, joined, registers, repeated, shuffled
from ullage_kernels.cpu.language.transfers import read, row_address

TAKES_UNSIGNED = target.HAS_VNNI or target.LANES == 16
"""Whether a weight's byte is read as 0 to 255. Elsewhere it is signed."""

WORDS = ir.VectorType(I32, target.LANES)
_SHORTS = ir.VectorType(I16, 2 * target.LANES)
BYTES = ir.VectorType(I8, 4 * target.LANES)
_WIDTH = 32 * target.LANES
_SMMLA = "llvm.aarch64.neon.smmla.v4i32.v16i8"
_X86 = {
    16: {
        "pmaddubsw": "avx512.pmaddubs.w.512",
        "pmaddwd": "avx512.pmaddw.d.512",
        "pshufb": "avx512.pshuf.b.512",
    },
    8: {"pmaddubsw": "avx2.pmadd.ub.sw", "pmaddwd": "avx2.pmadd.wd", "pshufb": "avx2.pshuf.b"},
}.get(target.LANES, {})

_Registers = list[list[Any]]  # a tile's rows, each cut into registers


@primitive
def add_dots(_: Any, sums: Any, x: Any, stride: Any, weights: Any, bits: Any) -> Any:
    """Return sums[r] + the dot products of each word x[r * stride + i] with the lanes of weights[i].

    The bytes of x are -127 to 127. If the constant `bits` is under 8, the weights' are 0 to 2**bits - 1.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        totals, rows = (
            [registers(builder, builder.extract_value(value, row)) for row in range(tile.rows)]
            for value, tile in ((args[0], sums), (args[3], weights))
        )
        starts = [row_address(builder, args[1], args[2], row) for row in range(sums.rows)]
        if target.HAS_SMMLA and sums.rows % 2 == weights.rows % 2 == 0:
            _add_squares(builder, totals, starts, rows)
        else:
            _add_lanes(builder, totals, starts, rows, bits.literal_value)
        return joined(builder, [concatenated(builder, row) for row in totals])

    return sums(sums, x, types.int64, weights, bits), emit


def _add_lanes(builder: Any, totals: _Registers, starts: list[Any], weights: _Registers, bits: int) -> None:
    add, depth = _method(bits)
    for first in range(0, len(weights), depth):
        steps = range(first, min(first + depth, len(weights)))
        for row, start in zip(totals, starts, strict=True):
            x = [spread_word(builder, start, step) for step in steps]
            for index, total in enumerate(row):
                row[index] = add(
                    builder, total, [builder.bitcast(weights[step][index], BYTES) for step in steps], x
                )


def _add_squares(builder: Any, totals: _Registers, starts: list[Any], weights: _Registers) -> None:
    """`smmla` multiplies two words of each of two tokens by two words of each of two lanes."""

    def transposed(first: Any, second: Any) -> list[Any]:
        return [shuffled(builder, first, order, second) for order in ([0, 1, 4, 5], [2, 3, 6, 7])]

    tokens, indices = range(0, len(totals), 2), range(len(totals[0]))
    squares = {(t, i): transposed(totals[t][i], totals[t + 1][i]) for t in tokens for i in indices}
    for step in range(0, len(weights), 2):
        for (token, index), halves in squares.items():
            words = [read(builder, builder.gep(starts[token + t], [I64(step)]), I32, 2) for t in (0, 1)]
            x = concatenated(builder, words)
            for half, order in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                lanes = shuffled(builder, weights[step][index], order, weights[step + 1][index])
                operands = (builder.bitcast(each, BYTES) for each in (x, lanes))
                halves[half] = call_llvm(builder, _SMMLA, WORDS, halves[half], *operands)
    for (token, index), halves in squares.items():
        totals[token][index], totals[token + 1][index] = transposed(*halves)


def spread_word(builder: Any, words: Any, index: int) -> Any:
    """Emit a register of bytes that has one word in every lane."""
    word = builder.load(builder.gep(words, [I64(index)]))
    return builder.bitcast(repeated(builder, word, target.LANES), BYTES)


def _method(bits: int) -> tuple[Callable[..., Any], int]:
    """An emitter that adds dot products to one register of sums, and how many it takes at a time."""
    if target.HAS_VNNI:
        return by_vnni, 1
    if target.HAS_SDOT:
        return _by_sdot, 1
    if not _X86:
        return _by_shorts, 1
    if bits == 8:
        return (_by_nibbles, 8) if TAKES_UNSIGNED else (_by_signed_pairs, 1)
    return _by_pairs, 2  # four products of 6 and 7 bits fit in an int16


def by_vnni(builder: Any, total: Any, weights: list[Any], x: list[Any]) -> Any:
    """The empty assembly keeps these in the order given. LLVM's own order runs short of registers."""
    operands = (builder.bitcast(each[0], WORDS) for each in (weights, x))  # LLVM 20 takes no bytes here
    total = call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{_WIDTH}", WORDS, total, *operands)
    return builder.asm(ir.FunctionType(WORDS, [WORDS]), "", "=v,0", [total], side_effect=True)


def _by_sdot(builder: Any, total: Any, weights: list[Any], x: list[Any]) -> Any:
    return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, total, weights[0], x[0])


def _by_pairs(builder: Any, total: Any, weights: list[Any], x: list[Any], multiple: int = 1) -> Any:
    pairs = [_x86(builder, "pmaddubsw", _SHORTS, *operands) for operands in zip(weights, x, strict=True)]
    return builder.add(total, _x86(builder, "pmaddwd", WORDS, reduce(builder.add, pairs), _SHORTS(multiple)))


def _by_signed_pairs(builder: Any, total: Any, weights: list[Any], x: list[Any]) -> Any:
    """Two products of whole bytes could saturate an int16, so the weights' signs move to x."""
    is_negative = builder.icmp_signed("<", weights[0], BYTES(0))
    sizes = builder.select(is_negative, builder.neg(weights[0]), weights[0])
    signed = call_llvm(builder, "llvm.x86.avx2.psign.b", BYTES, x[0], weights[0])
    return _by_pairs(builder, total, [sizes], [signed])


def _by_nibbles(builder: Any, total: Any, weights: list[Any], x: list[Any]) -> Any:
    """AVX-512 has no instruction that moves signs. Sixteen products of 4 and 7 bits fit in an int16."""
    total = _by_pairs(builder, total, [builder.and_(each, BYTES(15)) for each in weights], x)
    return _by_pairs(builder, total, [builder.lshr(each, BYTES(4)) for each in weights], x, 16)


def _by_shorts(builder: Any, total: Any, weights: list[Any], x: list[Any]) -> Any:
    def evens_and_odds(value: Any, halves: Any) -> tuple[Any, Any]:
        value, places = builder.bitcast(value, halves), halves(halves.element.width // 2)
        return builder.ashr(builder.shl(value, places), places), builder.ashr(value, places)

    operands = evens_and_odds(weights[0], _SHORTS), evens_and_odds(x[0], _SHORTS)
    pairs = builder.add(*map(builder.mul, *operands))
    return builder.add(total, builder.add(*evens_and_odds(pairs, WORDS)))


def looked_up(builder: Any, words: Any, table: list[int]) -> Any:
    """Emit the words with each byte, which is below 16, replaced by that entry of the table."""

    def register(indices: Any) -> Any:
        entries = BYTES(table * (target.LANES // 4))
        if _X86:
            return _x86(builder, "pshufb", BYTES, entries, indices)
        if target.IS_ARM:
            return call_llvm(builder, "llvm.aarch64.neon.tbl1.v16i8", BYTES, entries, indices)
        choices = [BYTES(entry) for entry in table]
        for bit in 1, 2, 4, 8:
            is_set = builder.icmp_unsigned("!=", builder.and_(indices, BYTES(bit)), BYTES(0))
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [builder.select(is_set, odd, even) for even, odd in pairs]
        return choices[0]

    found = [register(builder.bitcast(each, BYTES)) for each in registers(builder, words)]
    return concatenated(builder, [builder.bitcast(each, WORDS) for each in found])


def _x86(builder: Any, instruction: str, result: Any, *args: Any) -> Any:
    return call_llvm(builder, f"llvm.x86.{_X86[instruction]}", result, *args)
