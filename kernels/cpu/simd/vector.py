"""A Numba type for SIMD vectors, with Python's operators.

Numba's own vectoriser gives up on short loops, gathers and mixed integer widths. A `Vector` maps
straight onto an LLVM vector, which LLVM splits into whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable


class Vector(types.Type):  # type: ignore[misc]
    """`count` lanes of `dtype`."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


def lane_numbers(numbers: Any) -> Any:
    """Return an LLVM constant for a shuffle."""
    listed = list(numbers)
    return ir.Constant(ir.VectorType(ir.IntType(32), len(listed)), listed)


def as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    """Return `value` itself if it is a vector, else converted and repeated in every lane."""
    if isinstance(given, Vector):
        return value
    blank = ir.Constant(context.get_value_type(vector), ir.Undefined)
    lane = context.cast(builder, value, given, vector.dtype)
    first = builder.insert_element(blank, lane, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, lane_numbers([0] * vector.count))


def common_vector(*given: Any) -> Vector | None:
    """Return the one vector type among operands that are otherwise numbers."""
    vectors = {each for each in given if isinstance(each, Vector)}
    fits = all(isinstance(each, (Vector, types.Number)) for each in given)
    return vectors.pop() if len(vectors) == 1 and fits else None


Emit = Callable[[Any, Any, Any], Any]


def _define(function: Any, on_floats: Emit | None, on_integers: Emit | None, mask: bool) -> None:
    @type_callable(function)  # type: ignore[untyped-decorator]
    def _type(context: Any) -> Any:
        def result(a: Any, b: Any) -> Vector | None:
            vector = common_vector(a, b)
            return Vector(types.boolean, vector.count) if vector and mask else vector

        return result

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = common_vector(*signature.args)
        assert vector is not None
        emit = on_floats if isinstance(vector.dtype, types.Float) else on_integers
        assert emit is not None
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, *pair, vector) for pair in pairs))

    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operands)(lower)


def _instruction(name: str, **options: Any) -> Emit:
    return lambda builder, a, b: getattr(builder, name)(a, b, **options)


def _comparison(name: str, symbol: str) -> Emit:
    return lambda builder, a, b: getattr(builder, name)(symbol, a, b)


# Products may fuse with sums. No other fast-math flag is safe near infinities.
for _function, _floats, _integers in (
    (operator.add, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
):
    _define(_function, _instruction(_floats, flags=["contract"]), _instruction(_integers), False)
_define(operator.truediv, _instruction("fdiv"), None, False)
for _function, _integers in (
    (operator.and_, "and_"),
    (operator.or_, "or_"),
    (operator.lshift, "shl"),
    (operator.rshift, "lshr"),
):
    _define(_function, None, _instruction(_integers), False)
_define(operator.ne, _comparison("fcmp_unordered", "!="), None, True)
for _function, _symbol in (operator.lt, "<"), (operator.gt, ">"), (operator.eq, "=="):
    _define(
        _function, _comparison("fcmp_ordered", _symbol), _comparison("icmp_signed", _symbol), True
    )
