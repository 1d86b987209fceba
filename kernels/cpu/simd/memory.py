"""Moving vectors to and from contiguous arrays, which are indexed as if flat.

Indices never wrap around. With `NUMBA_BOUNDSCHECK=1`, every access here is checked too.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from lattice.kernels.cpu.simd.halves import number_type, rounded, widened
from lattice.kernels.cpu.simd.operations import call_llvm, intrinsic, llvm_name
from lattice.kernels.cpu.simd.vector import Vector, as_vector, lane_numbers

_INDEX = types.intp


class EvenAlike(NamedTuple):
    """An index for `gather` or `scatter_add` whose even lanes all mean lane 0, which saves work."""

    index: Any


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: Any = 1) -> Any:
    """Return the address of the `count` elements that begin at `at`."""
    assert kind.layout == "C"
    parts = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        end = builder.add(at, at.type(count) if isinstance(count, int) else count)
        below = builder.icmp_signed("<", at, at.type(0))
        with builder.if_then(builder.or_(below, builder.icmp_signed(">", end, parts.nitems))):
            context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
    return builder.gep(parts.data, [at])


def _vector_address(context: Any, builder: Any, vector: Vector, kind: Any, *where: Any) -> Any:
    address, stored = _address(context, builder, kind, *where), Vector(kind.dtype, vector.count)
    return builder.bitcast(address, context.get_value_type(stored).as_pointer())


@intrinsic
def read(typing: Any, array: Any, at: Any) -> Any:
    """Return `array[at]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widened(builder, array, builder.load(_address(context, builder, array, *args)))

    return number_type(array)(array, _INDEX), emit


@intrinsic
def write(typing: Any, array: Any, at: Any, value: Any) -> Any:
    """Set `array[at]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, place, number = args
        builder.store(
            rounded(builder, array, number), _address(context, builder, array, data, place)
        )

    return types.void(array, _INDEX, number_type(array)), emit


@intrinsic
def load(typing: Any, array: Any, at: Any, count: Any) -> Any:
    """Return `array[at : at + count]`."""
    vector = Vector(number_type(array), count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, place, _ = args
        address = _vector_address(context, builder, vector, array, data, place, vector.count)
        return widened(builder, array, builder.load(address, align=1))

    return vector(array, _INDEX, count), emit


@intrinsic
def store(typing: Any, array: Any, at: Any, vector: Any) -> Any:
    """Write `vector` from `array[at]` on."""
    assert vector.dtype == number_type(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, place, lanes = args
        address = _vector_address(context, builder, vector, array, data, place, vector.count)
        builder.store(rounded(builder, array, lanes), address, align=1)

    return types.void(array, _INDEX, vector), emit


def _first_lanes(context: Any, builder: Any, used: Any, count: int) -> Any:
    limit = as_vector(context, builder, used, _INDEX, Vector(types.int32, count))
    return builder.icmp_signed("<", lane_numbers(range(count)), limit)


@intrinsic
def load_part(typing: Any, array: Any, at: Any, used: Any, padding: Any, count: Any) -> Any:
    """Return `array[at : at + used]`, filled up to `count` lanes with `padding`."""
    vector = Vector(number_type(array), count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, place, length, filler, _ = args
        address = _vector_address(context, builder, vector, array, data, place, length)
        mask = _first_lanes(context, builder, length, vector.count)
        rest = rounded(builder, array, as_vector(context, builder, filler, padding, vector))
        name = f"llvm.masked.load.{llvm_name(Vector(array.dtype, vector.count))}.p0"
        stored = call_llvm(builder, name, rest.type, [address, ir.IntType(32)(1), mask, rest])
        return widened(builder, array, stored)

    return vector(array, _INDEX, _INDEX, padding, count), emit


@intrinsic
def store_part(typing: Any, array: Any, at: Any, used: Any, vector: Any) -> Any:
    """Write the first `used` lanes of `vector` from `array[at]` on."""
    assert vector.dtype == number_type(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, place, length, lanes = args
        address = _vector_address(context, builder, vector, array, data, place, length)
        mask = _first_lanes(context, builder, length, vector.count)
        name = f"llvm.masked.store.{llvm_name(Vector(array.dtype, vector.count))}.p0"
        lanes = rounded(builder, array, lanes)
        call_llvm(builder, name, ir.VoidType(), [lanes, address, ir.IntType(32)(1), mask])

    return types.void(array, _INDEX, _INDEX, vector), emit


def _indexed(context: Any, builder: Any, signature: Any, args: Any, lane: int, size: int) -> Any:
    """Return the address of record `base + index[at + lane]`, where a record is `size` numbers."""
    array, base, index, at, *_ = args
    array_type, _, index_type, *_ = signature.args
    if isinstance(index_type, types.BaseTuple):
        index, index_type, lane = builder.extract_value(index, 0), index_type[0], lane * (lane % 2)
    entry = builder.load(
        _address(context, builder, index_type, index, builder.add(at, at.type(lane)))
    )
    offset = builder.mul(context.cast(builder, entry, index_type.dtype, _INDEX), at.type(size))
    begin = builder.mul(base, at.type(size))
    if context.enable_boundscheck:
        return _address(context, builder, array_type, array, builder.add(begin, offset), size)
    return builder.gep(_address(context, builder, array_type, array, begin), [offset])


@intrinsic
def gather(typing: Any, array: Any, base: Any, index: Any, at: Any, count: Any, size: Any) -> Any:
    """Return the records `base + index[at : at + count]` of `array`, each `size` numbers long.

    It uses ordinary loads, because the gather instruction is slower on most processors.
    """
    record = Vector(array.dtype, size.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = context.get_value_type(record).as_pointer()
        parts = []
        for lane in range(count.literal_value):
            address = _indexed(context, builder, signature, args, lane, record.count)
            parts.append(builder.load(builder.bitcast(address, pointer), align=1))
        while len(parts) > 1:
            both = lane_numbers(range(2 * parts[0].type.count))
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.shuffle_vector(*pair, both) for pair in pairs]
        return widened(builder, array, parts[0])

    vector = Vector(number_type(array), count.literal_value * record.count)
    return vector(array, _INDEX, index, _INDEX, count, size), emit


def _strided(context: Any, builder: Any, kind: Any, args: Any, count: int) -> list[Any]:
    """Return the addresses of `count` elements, given the array, the first and the stride."""
    array, at, stride, _ = args
    places = (builder.add(at, builder.mul(stride, at.type(lane))) for lane in range(count))
    return [_address(context, builder, kind, array, place) for place in places]


@intrinsic
def load_strided(typing: Any, array: Any, at: Any, stride: Any, count: Any) -> Any:
    """Return `array[at::stride][:count]`."""
    vector = Vector(number_type(array), count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = context.get_value_type(Vector(array.dtype, vector.count))(ir.Undefined)
        for lane, address in enumerate(_strided(context, builder, array, args, vector.count)):
            lanes = builder.insert_element(lanes, builder.load(address), ir.IntType(32)(lane))
        return widened(builder, array, lanes)

    return vector(array, _INDEX, _INDEX, count), emit


@intrinsic
def store_strided(typing: Any, array: Any, at: Any, stride: Any, vector: Any) -> Any:
    """Write the lanes of `vector` to `array[at::stride]`."""
    assert vector.dtype == number_type(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = rounded(builder, array, args[-1])
        for lane, address in enumerate(_strided(context, builder, array, args, vector.count)):
            builder.store(builder.extract_element(lanes, ir.IntType(32)(lane)), address)

    return types.void(array, _INDEX, _INDEX, vector), emit


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Start loading the cache line of `array[at]`, which need not exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        options = [ir.IntType(32)(each) for each in (0, 3, 1)]  # For reading, to keep, as data.
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *options])

    return types.void(array, _INDEX), emit


@intrinsic
def scatter(typing: Any, array: Any, base: Any, index: Any, at: Any, vector: Any) -> Any:
    """Write each lane to `array[base + index[at + lane]]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = rounded(builder, array, args[-1])
        for lane in range(vector.count):
            address = _indexed(context, builder, signature, args, lane, 1)
            builder.store(builder.extract_element(lanes, ir.IntType(32)(lane)), address)

    return types.void(array, _INDEX, index, _INDEX, vector), emit


@intrinsic
def scatter_add(typing: Any, array: Any, base: Any, index: Any, at: Any, vector: Any) -> Any:
    """Add each lane to `array[base + index[at + lane]]`, in order."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        *_, lanes = args
        terms = dict.fromkeys(range(vector.count), lanes)
        if isinstance(index, types.BaseTuple):
            even, count = lanes, vector.count
            while count > 2:
                count //= 2
                halves = (lane_numbers(range(first, first + count)) for first in (0, count))
                even = builder.fadd(*[builder.shuffle_vector(even, even, half) for half in halves])
            terms = {0: even} | dict.fromkeys(range(1, vector.count, 2), lanes)
        for lane, source in terms.items():
            address = _indexed(context, builder, signature, args, lane, 1)
            value = builder.extract_element(source, ir.IntType(32)(lane))
            builder.store(builder.fadd(builder.load(address), value), address)

    return types.void(array, _INDEX, index, _INDEX, vector), emit


@intrinsic
def take_ticket(typing: Any, counter: Any) -> Any:
    """Return `counter[0]` and add 1 to it, safely between threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, counter, args[0], context.get_constant(_INDEX, 0))
        return builder.atomic_rmw(
            "add", address, context.get_constant(counter.dtype, 1), "monotonic"
        )

    return counter.dtype(counter), emit


@intrinsic
def peek(typing: Any, counter: Any) -> Any:
    """Return `counter[0]`, read afresh each time, since another thread may have changed it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, counter, args[0], context.get_constant(_INDEX, 0))
        return builder.load_atomic(address, "monotonic", counter.dtype.bitwidth // 8)

    return counter.dtype(counter), emit
