"""Operations on the lanes of a `Vector`. Counts and types must be compile-time constants."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from lattice.kernels.cpu.simd.vector import Vector, as_vector, common_vector, lane_numbers


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's decorator, for functions that need the values of constant arguments."""
    operation: Callable[..., Any] = extending.intrinsic(prefer_literal=True)(define)
    return operation


def call_llvm(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    """Emit a call of one of LLVM's own functions."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def llvm_name(vector: Vector) -> str:
    """Return the suffix by which LLVM's functions name a vector type."""
    letter = "f" if isinstance(vector.dtype, types.Float) else "i"
    return f"v{vector.count}{letter}{vector.dtype.bitwidth}"


@intrinsic
def splat(typing: Any, value: Any, count: Any) -> Any:
    """Repeat a number in `count` lanes."""
    vector = Vector(types.unliteral(value), count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[0], value, vector)

    return vector(value, count), emit


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    """Return one lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return vector.dtype(vector, types.intp), emit


@intrinsic
def slide(typing: Any, lower: Any, upper: Any, by: Any) -> Any:
    """Return one vector's worth of the lanes of both, from lane `by` of `lower` on.

    A negative `by` counts from the end of `lower`.
    """
    first = by.literal_value % lower.count
    lanes = range(first, first + lower.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.shuffle_vector(args[0], args[1], lane_numbers(lanes))

    return lower(lower, upper, by), emit


@intrinsic
def zip_lanes(typing: Any, even: Any, odd: Any) -> Any:
    """Return one vector of alternating lanes."""
    lanes = [place // 2 + place % 2 * even.count for place in range(2 * even.count)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.shuffle_vector(*args, lane_numbers(lanes))

    return Vector(even.dtype, len(lanes))(even, odd), emit


@intrinsic
def unzip(typing: Any, vector: Any) -> Any:
    """Return the even lanes, and the odd ones."""
    result = types.UniTuple(Vector(vector.dtype, vector.count // 2), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = [lane_numbers(range(first, vector.count, 2)) for first in (0, 1)]
        parts = [builder.shuffle_vector(args[0], args[0], half) for half in halves]
        return context.make_tuple(builder, result, parts)

    return result(vector), emit


@intrinsic
def transposed(typing: Any, vectors: Any) -> Any:
    """Return four vectors of eight lanes, given a tuple of eight vectors of four."""
    result = types.UniTuple(Vector(vectors.dtype.dtype, 8), 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def mixed(one: Any, other: Any, first: int, lanes: list[int]) -> Any:
            """Both halves are treated alike, which takes one instruction."""
            both = [first + half + each for half in (0, 4) for each in lanes]
            return builder.shuffle_vector(one, other, lane_numbers(both))

        given = cgutils.unpack_tuple(builder, args[0])
        a, b, c, d = (
            builder.shuffle_vector(*given[at::4], lane_numbers(range(8))) for at in range(4)
        )
        parts = []
        for pair in 0, 2:
            ab, cd = mixed(a, b, pair, [0, 8, 1, 9]), mixed(c, d, pair, [0, 8, 1, 9])
            parts += [mixed(ab, cd, first, [0, 1, 8, 9]) for first in (0, 2)]
        return context.make_tuple(builder, result, parts)

    return result(vectors), emit


@intrinsic
def select(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """Return `chosen` in the lanes of `mask`, and `otherwise` in the rest."""
    vector = common_vector(chosen, otherwise)
    assert vector is not None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, first, second = args
        first = as_vector(context, builder, first, chosen, vector)
        return builder.select(lanes, first, as_vector(context, builder, second, otherwise, vector))

    return vector(mask, chosen, otherwise), emit


@intrinsic
def either(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`select` for single float64 numbers. It never becomes a branch, which could mispredict."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choice = builder.select(*args)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    return types.float64(types.boolean, types.float64, types.float64), emit


def _extreme(symbol: str) -> Callable[..., Any]:
    @intrinsic
    def extreme(typing: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            second = as_vector(context, builder, args[1], b, a)
            return builder.select(builder.fcmp_ordered(symbol, args[0], second), args[0], second)

        return a(a, b), emit

    return extreme


# As in x86's instructions, the second argument wins if either is NaN.
larger, smaller = _extreme(">"), _extreme("<")


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    @intrinsic
    def reduce(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, count = args[0], vector.count
            while count > 1:
                count //= 2
                low = builder.shuffle_vector(value, value, lane_numbers(range(count)))
                high = builder.shuffle_vector(value, value, lane_numbers(range(count, 2 * count)))
                value = combine(builder, low, high)
            return builder.extract_element(value, ir.IntType(32)(0))

        return vector.dtype(vector), emit

    return reduce


sum_of_lanes = _reduction(lambda builder, a, b: builder.fadd(a, b))
largest_lane = _reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    """Return whether any lane of `mask` is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), emit


@intrinsic
def nearest(typing: Any, vector: Any) -> Any:
    """Round to whole numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.rint.{llvm_name(vector)}", args[0].type, [args[0]])

    return vector(vector), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`. It rounds alike everywhere, whereas `+` may fuse with either product."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = [args[0], as_vector(context, builder, args[1], b, a)]
        return call_llvm(builder, f"llvm.fmuladd.{llvm_name(a)}", args[0].type, [*factors, args[2]])

    return a(a, b, c), emit


@intrinsic
def convert(typing: Any, vector: Any, dtype: Any) -> Any:
    """Widen or narrow floating-point lanes, to a type or to that of another vector."""
    result = Vector(dtype.dtype, vector.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if result == vector:
            return args[0]
        change = builder.fpext if result.dtype.bitwidth > vector.dtype.bitwidth else builder.fptrunc
        return change(args[0], context.get_value_type(result))

    return result(vector, dtype), emit


@intrinsic
def reinterpret(typing: Any, vector: Any, dtype: Any) -> Any:
    """Return the same bits as lanes of another type of the same width."""
    result = Vector(dtype.dtype, vector.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(vector, dtype), emit


@intrinsic
def keep_rolled(typing: Any) -> Any:
    """Stop LLVM from unrolling the enclosing loop. That slows a loop of few iterations."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind"))

    return types.void(), emit


@intrinsic
def set_float_mode(typing: Any, mode: Any) -> Any:
    """Set this thread's floating-point mode, and return the old one.

    Only x86 needs it: there, arithmetic on denormals can be a hundred times slower.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not builder.module.triple.startswith("x86_64"):
            return args[0]
        word = cgutils.alloca_once(builder, ir.IntType(32))
        address = builder.bitcast(word, cgutils.voidptr_t)
        call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [address])
        old = builder.load(word)
        builder.store(args[0], word)
        call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [address])
        return old

    return types.int32(types.int32), emit


NO_DENORMALS = 0x9FC0
"""The default mode, with denormal inputs and results taken as 0."""
