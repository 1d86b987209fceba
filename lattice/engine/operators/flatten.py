"""The one place where an operator's named arguments become a flat list, and are rebuilt from it.

torch's dispatcher takes only tensors, numbers, strings and lists of them. So a NamedTuple is
spread into its fields, a semiring into its name and parameters, and graphs into a `PackedBatch`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_type_hints

from lattice.engine.operators.packing import AnyBatch, PackedBatch, pack
from lattice.graphs.structure.base import Batch
from lattice.semirings import Semiring, semiring_named


class _PackedSemiring(NamedTuple):
    name: str
    parameters: list[float]


_PACKED_AS: dict[Any, Any] = {Semiring: _PackedSemiring, AnyBatch: PackedBatch}


def is_record(kind: Any) -> bool:
    """Return whether the annotation `kind` is a NamedTuple."""
    return hasattr(kind, "_fields")


def flat_fields(name: str, kind: Any) -> dict[str, Any]:
    """Return the names and types of the flat arguments that stand for `name: kind`."""
    kind = _PACKED_AS.get(kind, kind)
    if not is_record(kind):
        return {name: kind}
    parts = [flat_fields(f"{name}_{field}", each) for field, each in get_type_hints(kind).items()]
    return {flat_name: leaf for part in parts for flat_name, leaf in part.items()}


def flatten(value: Any) -> list[Any]:
    """Return the flat arguments that stand for `value`."""
    if isinstance(value, Semiring):
        value = _PackedSemiring(value.name, value.parameters())
    elif isinstance(value, Batch):
        value = pack(value)
    if isinstance(value, tuple):
        if not hasattr(value, "_fields"):  # A plain tuple stands for a list of numbers.
            return [list(value)]
        return [leaf for field in value for leaf in flatten(field)]
    return [value]


def rebuild(kind: Any, flat: Iterator[Any]) -> Any:
    """Take a value of type `kind` from `flat`.

    Graphs stay packed, because their tensors have no values while a program is traced.
    """
    record = _PACKED_AS.get(kind, kind)
    if not is_record(record):
        return next(flat)
    fields = [rebuild(each, flat) for each in record.__annotations__.values()]
    return semiring_named(*fields) if kind is Semiring else record(*fields)
