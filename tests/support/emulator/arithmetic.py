"""What each arithmetic opcode of PTX computes, as a C function over the 32 lanes of a warp.

An expression reads the raw bits of its operands as `a`, `b`, `c` and `d`. An opcode or a modifier
that is not known here raises, so that nothing is emulated by guesswork.
"""

import ctypes
import functools

from tests.support.emulator.native import library, source_of

FLOATS = ("f16", "bf16", "f32", "f64")

_KNOWN_MODIFIERS = {
    *("rn", "rni", "rzi", "rmi", "rpi", "ftz", "approx", "full", "NaN", "sat"),
    *("lo", "hi", "wide", "l", "r", "wrap", "to", "global"),
}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}

_FUNCTION = """
void compute(Bits *out, const Bits *as, const Bits *bs, const Bits *cs, const Bits *ds) {
  Bits results[32];
  for (int lane = 0; lane < 32; lane++) {
    Bits a = as[lane], b = bs[lane], c = cs[lane], d = ds[lane];
    results[lane] = %s;
  }
  __builtin_memcpy(out, results, sizeof results);
}
"""


def width(kind):
    """Return the bits of a PTX type."""
    return 1 if kind == "pred" else int(kind.lstrip("bfsu"))


@functools.cache
def address_of(opcode):
    """Return the address of the compiled function for `opcode`."""
    compiled = library(source_of("values.h") + _FUNCTION % _expression(opcode))
    return ctypes.cast(compiled.compute, ctypes.c_void_p).value


def _expression(opcode):
    name, *modifiers, kind = opcode.split(".")
    if name == "setp":
        return _comparison(modifiers[0], kind, "ftz" in modifiers, modifiers[1:])
    result_kind = kind
    if name == "cvt":
        result_kind = modifiers.pop()
    elif kind in FLOATS and modifiers[-1:] == ["f32"]:  # Only the first operand is a half type.
        return _expression(".".join([name, *modifiers])).replace("f32(a)", f"{kind}(a)")
    _require(opcode, set(modifiers) <= _KNOWN_MODIFIERS)
    if name in ("mov", "cvta"):
        return "a"
    if name == "selp":
        return "c & 1 ? a : b"
    if name == "cvt":
        value = _conversion(modifiers, kind, result_kind)
    elif kind in FLOATS:
        value = _floating(name, modifiers, kind)
    else:
        _require(opcode, "sat" not in modifiers)
        value = _integer(name, modifiers, kind)
        result_kind = f"{kind[0]}{2 * width(kind)}" if "wide" in modifiers else kind
    _require(opcode, value is not None)
    if result_kind not in FLOATS:
        return _read(f"({value})", result_kind)
    if "sat" in modifiers:
        value = f"({value}) > 0 ? (({value}) < 1 ? ({value}) : 1) : 0"
    is_flushed = "ftz" in modifiers and result_kind == "f32"
    return f"to_{result_kind}({'flushed' * is_flushed}({value}))"


def _require(opcode, is_known):
    if not is_known:
        raise NotImplementedError(f"the emulator does not know {opcode}")


def _read(operand, kind, is_flushed=False):
    """Return the C value that the raw bits of `operand` stand for."""
    if kind in FLOATS:
        return f"{'flushed' * (is_flushed and kind == 'f32')}(from_{kind}({operand}))"
    if kind == "pred":
        return f"({operand} & 1)"
    return f"(({'u' * (kind[0] != 's')}int{width(kind)}_t){operand})"


def _comparison(relation, kind, is_flushed, others):
    _require(f"setp.{relation}.{others}", set(others) <= {"ftz"})
    a, b = (_read(each, kind, is_flushed) for each in "ab")
    unordered = f"({a} != {a} | {b} != {b})"
    if relation in ("nan", "num"):
        return "!" * (relation == "num") + unordered
    relation = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(relation, relation)
    holds = f"({a} {_COMPARISONS[relation[:2]]} {b})"
    return f"{unordered} | {holds}" if relation[2:] == "u" else f"!{unordered} & {holds}"


def _conversion(modifiers, source, target):
    value = _read("a", source, "ftz" in modifiers)
    for rounding in set(modifiers) & set(_ROUNDINGS):
        value = f"__builtin_{_ROUNDINGS[rounding]}({value})"
    if target in FLOATS:
        return value
    if source not in FLOATS:
        return None if "sat" in modifiers else value
    bits, is_signed = width(target), target[0] == "s"
    least, most = -(2 ** (bits - 1)) * is_signed, 2 ** (bits - is_signed) - 1
    for_nan = 2 ** (bits - 1) if source == "f64" or bits == 64 else 0
    return f"saturated({value}, {least % 2**64}ull, {most}ull, {for_nan}ull)"


def _floating(name, modifiers, kind):
    a, b, c = (_read(each, kind, "ftz" in modifiers) for each in "abc")
    single = "f" * (kind != "f64")
    if name in _SYMBOLS:
        exact = f"{a} {_SYMBOLS[name]} {b}"
    elif name in ("min", "max"):
        is_less = f"({a} < {b} | ({a} == {b} & __builtin_copysign(1, {a}) < 0))"  # -0 is below +0.
        ordered = f"({is_less} ? {a} : {b})" if name == "min" else f"({is_less} ? {b} : {a})"
        ordered = f"({a} != {a} | {b} != {b} ? {b} : {ordered})"
        if "NaN" in modifiers:
            return f"{a} != {a} ? {a} : {ordered}"
        return f"{b} != {b} ? {a} : {ordered}"
    else:
        exact = {
            "fma": f"__builtin_fma{single}({a}, {b}, {c})",
            "abs": f"__builtin_fabs{single}({a})",
            "neg": f"-{a}",
            "rcp": f"1 / {a}",
            "ex2": f"__builtin_exp2{single}({a})",
            "lg2": f"__builtin_log2{single}({a})",
        }.get(name)
    if exact is None or not {"approx", "full"} & set(modifiers):
        return exact
    # An approximation in float64 has only the upper half of its bits.
    return f"approximate({exact})" if single else f"from_f64(to_f64({exact}) >> 32 << 32)"


def _integer(name, modifiers, kind):
    a, b = (_read(each, kind) for each in "ab")
    bits, shift = width(kind), _read("b", "u32")
    if name in ("mul", "mad"):
        product = f"(Bits){a} * (Bits){b}"
        if "hi" in modifiers:
            product = (
                f"(Bits)((__int128){a} * {b} >> {bits})" if bits == 64 else f"({product} >> {bits})"
            )
        return product + " + c" * (name == "mad")
    if name in ("div", "rem"):
        return f"{b} == 0 ? -1 : (__int128){a} {'/' if name == 'div' else '%'} {b}"
    if name in _SYMBOLS:
        return f"a {_SYMBOLS[name]} b"
    if name == "shf":
        both = f"((Bits){b} << 32 | {a})"
        shifted = f"{both} << (c & 31) >> 32" if "l" in modifiers else f"{both} >> (c & 31)"
        return shifted if "wrap" in modifiers else None
    field = "((((Bits)1 << (d & 255)) - 1) << (c & 255))"
    widest = "int64_t" if kind[0] == "s" else "Bits"
    return {
        "min": f"{a} < {b} ? {a} : {b}",
        "max": f"{a} > {b} ? {a} : {b}",
        "abs": f"{a} < 0 ? -a : a",
        "neg": "-a",
        "not": "~a",
        "shl": f"{shift} >= {bits} ? 0 : a << {shift}",
        "shr": f"{shift} >= {bits} ? -({a} < 0) : {a} >> {shift}",
        "bfe": f"({widest})((Bits){a} << (64 - (b & 255) - (c & 255))) >> (64 - (c & 255))",
        "bfi": f"b & ~{field} | a << (c & 255) & {field}",
        "prmt": "permuted(a, b, c)",
    }.get(name)
