"""From a kernel's PTX to the steps that machine.c runs.

Every operand becomes a register, constants and parameters included. An instruction that works on
several values becomes several steps, of which only the first counts as issued.
"""

import ctypes
import enum
import re

from tests.support.emulator.arithmetic import address_of, width

_SPECIAL_REGISTERS = ("%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z")
"""The first registers, which machine.c fills."""

_UNSET = 2**64 - 1
"""What a register holds before it is written: NaN in every floating type."""


class Kind(enum.IntEnum):
    """As in machine.c."""

    COMPUTE, LOAD, STORE, ATOMIC_ADD, SHUFFLE, BRANCH, BARRIER, WARP_BARRIER, RETURN = range(9)


class Step(ctypes.Structure):
    """As in machine.c, which says what the fields hold."""

    _fields_ = (
        ("compute", ctypes.c_void_p),
        ("operands", ctypes.c_int32 * 4),
        *((name, ctypes.c_int32) for name in ("kind", "result", "guard", "is_negated", "target")),
        *((name, ctypes.c_int32) for name in ("size", "alignment", "is_shared", "acquires")),
        *((name, ctypes.c_int32) for name in ("is_issued", "is_float64", "line")),
    )


class Program:
    """A decoded kernel.

    Attributes:
        steps: an array of `Step`.
        initial: each register's value at the start. A launch fills in the parameters.
        parameters: the register of each parameter.
    """

    def __init__(self, ptx):
        self.initial, self._registers, self._steps, self._shared_fields = [], {}, [], {}
        for name in _SPECIAL_REGISTERS:
            self._register(name)
        code = re.sub(r"//.*|^[ \t]*\.(loc|file)\b.*", "", ptx.split(".section")[0], flags=re.M)
        entry = re.search(r"\.entry \w+\((.*?)\)[^{]*\{(.*)\}", code, re.S)
        self.parameters = [self._register(each.split()[-1]) for each in entry[1].split(",")]
        labels, self._branches = {}, []
        line = code.count("\n", 0, entry.start(2)) + 1
        for statement in entry[2].split(";"):
            line += statement.count("\n")
            prefix, text = re.match(r"((?:\s|[{}]|\$?\w+:(?!:))*)(.*)", statement, re.S).groups()
            labels.update(dict.fromkeys(re.findall(r"(\$?\w+):", prefix), len(self._steps)))
            if text and not text.startswith("."):
                self._instruction(" ".join(text.split()), line)
        self._shared_fields = {"guard": -1}
        self._emit(Kind.RETURN)
        for step, label in self._branches:
            step.target = labels[label]
        self.steps = (Step * len(self._steps))(*self._steps)

    def _register(self, name):
        name = str(name)
        if name not in self._registers:
            self._registers[name] = len(self.initial)
            self.initial.append(_initial_value(name))
        return self._registers[name]

    def _emit(self, kind, result="_", operands=(), **fields):
        registers = (ctypes.c_int32 * 4)(*map(self._register, operands))
        fields = {**self._shared_fields, **fields}
        step = Step(kind=kind, result=self._register(result), operands=registers, **fields)
        self._steps.append(step)
        return step

    def _compute(self, opcode, result, *operands):
        self._emit(Kind.COMPUTE, result, operands, compute=address_of(opcode))
        return result

    def _instruction(self, text, line):
        negation, guard, opcode, rest = re.match(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text).groups()
        operands = [each.strip() for each in re.findall(r"\s*(\{.*?\}|[^,]+)\s*,?", rest)]
        name, *modifiers = opcode.split(".")
        self._shared_fields = {
            "guard": self._register(guard) if guard else -1,
            "is_negated": bool(negation),
            "line": line,
        }
        first = len(self._steps)
        decode = getattr(self, f"_decode_{name}", None)
        if decode is not None:
            decode(modifiers, *operands)
        elif any(each.endswith("x2") for each in modifiers):
            self._pairs(name, modifiers, *operands)
        else:
            self._compute(opcode, *operands)
        self._steps[first].is_issued = True
        self._steps[first].is_float64 = "f64" in modifiers and name not in (
            "ld",
            "st",
            "mov",
            "selp",
        )

    def _decode_ret(self, modifiers):
        self._emit(Kind.RETURN)

    def _decode_bra(self, modifiers, label):
        self._branches.append((self._emit(Kind.BRANCH), label))

    def _decode_bar(self, modifiers, which):
        self._emit(Kind.WARP_BARRIER if "warp" in modifiers else Kind.BARRIER)

    _decode_barrier = _decode_bar

    def _decode_mov(self, modifiers, result, source):
        results, sources = _members(result), _members(source)
        bits = width(modifiers[-1]) // max(len(results), len(sources))
        if len(results) > 1:
            for at, each in enumerate(results):
                self._compute("bfe.u64", each, source, at * bits, bits)
        elif len(sources) > 1:
            for at, each in enumerate(sources):
                self._compute("bfi.b64", "joined", each, "joined" if at else 0, at * bits, bits)
            self._compute("mov.b64", result, "joined")
        else:
            self._compute("mov.b64", *results, *sources)

    def _pairs(self, name, modifiers, result, *operands):
        """Decode an instruction on two packed floats."""
        opcode = ".".join([name, *(each.removesuffix("x2") for each in modifiers)])
        bits = width(next(each for each in modifiers if each.endswith("x2"))[:-2])
        for at in range(2):
            if name == "cvt":
                halves = [operands[1 - at]]
            else:
                halves = [
                    self._compute("bfe.u64", f"half_{place}", each, at * bits, bits)
                    for place, each in enumerate(operands)
                ]
            self._compute(opcode, f"pair_{at}", *halves)
        self._compute("bfi.b64", result, "pair_1", "pair_0", bits, bits)

    def _access(self, kind, modifiers, place, values):
        """Emit an access for each of `values`, which lie side by side in memory."""
        size, is_shared = width(modifiers[-1]) // 8, any("shared" in each for each in modifiers)
        if not (is_shared or "global" in modifiers):
            raise NotImplementedError(f"the emulator has no memory for {'.'.join(modifiers)}")
        for at, value in enumerate(values):
            base, offset = _base_and_offset(place)
            self._emit(
                kind,
                result=value if kind == Kind.LOAD else "old",
                operands=(base, offset + at * size, value),
                size=size,
                alignment=size if at else size * len(values),
                is_shared=is_shared,
                acquires="acq_rel" in modifiers,
            )

    def _decode_ld(self, modifiers, result, place):
        results, kind = _members(result), modifiers[-1]
        if any(each.startswith("param") for each in modifiers):
            self._compute(f"cvt.u64.u{width(kind)}", result, place.strip("[] "))
        else:
            self._access(Kind.LOAD, modifiers, place, results)
        for each in results if kind[0] == "s" else ():
            self._compute(f"cvt.s64.{kind}", each, each)

    def _decode_st(self, modifiers, place, source):
        self._access(Kind.STORE, modifiers, place, _members(source))

    def _decode_red(self, modifiers, place, source):
        if "add" not in modifiers or modifiers[-1][0] not in "us":
            raise NotImplementedError(
                f"the only atomic is an integer sum, not {'.'.join(modifiers)}"
            )
        self._access(Kind.ATOMIC_ADD, modifiers, place, [source])

    def _decode_atom(self, modifiers, result, place, source):
        self._decode_red(modifiers, place, source)
        self._compute("mov.b64", result, "old")

    def _decode_shfl(self, modifiers, result, source, lane, limit, members):
        whole_warp = {"bfly": 31, "idx": 31, "up": 0}.get(modifiers[1])
        if whole_warp is None or _initial_value(limit) != whole_warp or "|" in result:
            raise NotImplementedError(f"the emulator does not know shfl.{'.'.join(modifiers)}")
        if modifiers[1] == "bfly":
            lane = self._compute("xor.b32", "lane", "%laneid", lane)
        if modifiers[1] == "up":  # A lane with no such source keeps its own value.
            self._compute("setp.ge.s32", "has_source", "%laneid", lane)
            lane = self._compute("sub.s32", "lane", "%laneid", lane)
            lane = self._compute("selp.b32", "lane", lane, "%laneid", "has_source")
        self._emit(Kind.SHUFFLE, result, (source, lane))

    def _decode_redux(self, modifiers, result, source, members):
        self._compute("mov.b64", "reduced", source)
        for distance in 1, 2, 4, 8, 16:
            self._decode_shfl(["sync", "bfly"], "other", "reduced", distance, "31", members)
            self._compute(".".join(modifiers[1:]), "reduced", "reduced", "other")
        self._compute("mov.b64", result, "reduced")

    def _matrix_places(self, modifiers, place, matrix):
        """Yield the addresses of a lane's two elements of an 8 by 8 matrix of 16-bit values.

        Each of eight lanes names one row. A lane holds two neighbours of a row, or with `trans`
        of a column.
        """
        base, offset = _base_and_offset(place)
        for element in range(2):
            row = self._compute("shr.u32", "row", "%laneid", 2)
            self._compute("and.b32", "column", "%laneid", 3)
            column = self._compute("mad.lo.u32", "column", "column", 2, element)
            if "trans" in modifiers:
                row, column = column, row
            self._compute("add.u32", "lane", row, 8 * matrix)
            self._emit(Kind.SHUFFLE, "address", (base, "lane"))
            yield f"{self._compute('mad.lo.u32', 'address', column, 2, 'address')}+{offset}"

    def _decode_ldmatrix(self, modifiers, result, place):
        for matrix, each in enumerate(_members(result)):
            for element, address in enumerate(self._matrix_places(modifiers, place, matrix)):
                self._access(Kind.LOAD, modifiers, address, [f"half_{element}"])
            self._compute("bfi.b64", each, "half_1", "half_0", 16, 16)

    def _decode_stmatrix(self, modifiers, place, source):
        for matrix, each in enumerate(_members(source)):
            for element, address in enumerate(self._matrix_places(modifiers, place, matrix)):
                half = self._compute("bfe.u64", "half_0", each, 16 * element, 16)
                self._access(Kind.STORE, modifiers, address, [half])


def _members(operand):
    return [each.strip() for each in operand.strip("{} ").split(",")]


def _base_and_offset(place):
    base, _, offset = place.strip("[] ").partition("+")
    return base.strip(), int(offset or 0)


def _initial_value(name):
    if re.fullmatch(r"0[fd][0-9A-F]+", name):
        return int(name[2:], 16)
    if re.match(r"-?\d", name):
        return int(name.rstrip("U"), 0) % 2**64
    if not (name in _SPECIAL_REGISTERS or re.fullmatch(r"%[a-z_]+\d+|\w+|%(temp|tmp)\w*", name)):
        raise NotImplementedError(f"the emulator does not know the operand {name}")
    return 0 if name == "global_smem" else _UNSET
