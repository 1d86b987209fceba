"""Half types, which Numba lacks. An int16 array holds bfloat16, and a uint16 array float16.

`memory.py` reads their numbers as float32, and rounds them to nearest even when it writes them.
Both take only integer instructions, as not every processor has others for float16.
"""

from typing import Any

from llvmlite import ir
from numba import types

_INFINITY = 0xFF << 23
_REBIAS = (127 - 15) << 23
"""Float32's bias of the exponent, less float16's."""

_LEAST_NORMAL, _LEAST_INFINITE = _REBIAS + (1 << 23), _REBIAS + (31 << 23)
"""Of float16, as the bits of float32."""


def number_type(array: Any) -> Any:
    """Return the type that the numbers of `array` are read as."""
    return types.float32 if array.dtype.bitwidth == 16 else array.dtype


def _shaped(like: Any, *kinds: Any) -> list[Any]:
    is_vector = isinstance(like.type, ir.VectorType)
    return [ir.VectorType(each, like.type.count) if is_vector else each for each in kinds]


def widened(b: Any, array: Any, stored: Any) -> Any:
    """Emit, with the builder `b`, the number or the vector that `array` has `stored`."""
    if array.dtype.bitwidth != 16:
        return stored
    word, real = _shaped(stored, ir.IntType(32), ir.FloatType())
    bits = b.shl(b.zext(stored, word), word(16))
    if array.dtype.signed:
        return b.bitcast(bits, real)
    size = b.add(b.lshr(b.and_(bits, word(2**31 - 1)), word(3)), word(_REBIAS))
    small = b.fsub(b.bitcast(b.add(size, word(1 << 23)), real), real(2.0**-14))
    size = b.select(b.icmp_signed("<", size, word(_LEAST_NORMAL)), b.bitcast(small, word), size)
    is_finite = b.icmp_signed("<", size, word(_LEAST_INFINITE))
    size = b.select(is_finite, size, b.or_(size, word(_INFINITY)))
    return b.bitcast(b.or_(size, b.and_(bits, word(-(2**31)))), real)


def rounded(b: Any, array: Any, value: Any) -> Any:
    """Emit, with the builder `b`, what `array` stores for a number or a vector."""
    if array.dtype.bitwidth != 16:
        return value
    word, half = _shaped(value, ir.IntType(32), ir.IntType(16))

    def cut(bits: Any, count: int) -> Any:
        is_odd = b.and_(b.lshr(bits, word(count)), word(1))
        return b.lshr(b.add(b.add(bits, word(2 ** (count - 1) - 1)), is_odd), word(count))

    bits = b.bitcast(value, word)
    if array.dtype.signed:
        stored = cut(bits, 16)
    else:
        size = b.and_(bits, word(2**31 - 1))
        # Adding a half rounds a small number to float16's last place.
        small = b.bitcast(b.fadd(b.bitcast(size, value.type), value.type(0.5)), word)
        stored = cut(b.sub(size, word(_REBIAS)), 13)
        stored = b.select(b.icmp_signed("<", size, word(_LEAST_NORMAL)), small, stored)
        stored = b.select(b.icmp_signed("<", size, word(_LEAST_INFINITE)), stored, word(31 << 10))
        stored = b.or_(stored, b.lshr(b.xor(bits, size), word(16)))
    return b.trunc(b.select(b.fcmp_unordered("uno", value, value), word(0x7FC0), stored), half)
