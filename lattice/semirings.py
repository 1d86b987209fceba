"""What a sum over paths means. One such value travels from a query to a kernel.

A semiring names a result. Each back end computes it in a number format of its own choice.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from lattice._checks import number

_BY_NAME: dict[str, type["Semiring"]] = {}


class Folding(NamedTuple):
    """How the routes of epsilons between two steps become one arc."""

    selective: "Selective | None" = None  # keeps the best route; None adds them all up
    every_state: bool = False  # whether paths may be anywhere, as for a leak or for beta
    taped: bool = False  # whether to record the sums, so that counts and draws can be unfolded
    means: bool = False  # whether an arc weighs its routes' mean log weight, as an entropy needs


class Semiring:
    """The base of all semirings. A product of logs is always their sum, and `-inf` is zero."""

    name: ClassVar[str]

    kind: ClassVar[Any]
    """Its class, by which back ends look up their kernels."""

    leak: Any = 0.0
    """The coefficient of the leak between states, or 0 if there is none."""

    folding: Any = Folding()
    """How it folds epsilons."""

    def __init_subclass__(cls) -> None:
        cls.kind = cls
        if "name" in vars(cls):
            _BY_NAME[cls.name] = cls

    def parameters(self) -> list[float]:
        """Return the arguments from which `semiring_named` makes this semiring again."""
        return []


class Selective(Semiring):
    """A semiring whose sum keeps one of its terms, so that a total is the score of one path."""

    @property
    def folding(self) -> Folding:
        return Folding(self)

    def key(self, logs: NDArray[Any]) -> NDArray[Any]:
        """Return a key for each log. A sum keeps the term with the highest key."""
        raise NotImplementedError


@dataclass(frozen=True)
class Log(Semiring):
    """The log of the summed probabilities of all paths.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    >>> lattice.total_score(torch.zeros(1, 3, 2), graph, semiring=Log()).exp()
    tensor([8.])
    """

    name = "log"


@dataclass(frozen=True)
class _Leaking(Semiring):
    coefficient: float

    @property
    def leak(self) -> float:
        return float(self.coefficient)

    @property
    def folding(self) -> Folding:
        return Folding(every_state=self.coefficient > 0)

    def parameters(self) -> list[float]:
        return [self.leak]


@dataclass(frozen=True)
class Leaky(_Leaking):
    """`Log`, where probability also leaks between any two states, as in Kaldi's leaky HMM.

    At every step, the last included, and before arcs or final weights apply,
    `alpha += coefficient * sum(alpha) * graph.leak`. Nothing is renormalised.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0)], final=0)
    >>> lattice.total_score(torch.zeros(1, 1, 1), graph, semiring=Leaky(0.5)).exp()  # 1.5 * 1.5
    tensor([2.2500])
    """

    name = "leaky"

    def __post_init__(self) -> None:
        number(self.coefficient, "coefficient", least=0)


@dataclass(frozen=True)
class Tropical(Selective):
    """The score of the best path, added up in float64. Ties are broken as in `best_path`.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    >>> lattice.total_score(torch.tensor([[[1.0, 2.0], [4.0, 3.0]]]), graph, semiring=Tropical())
    tensor([6.])
    """

    name = "tropical"

    def key(self, logs: NDArray[Any]) -> NDArray[Any]:
        return logs


@dataclass(frozen=True)
class Expectation(_Leaking):
    """`Leaky(coefficient)`, where each value also carries its derivative along a direction.

    The engine uses it for entropies, expected costs and second derivatives. No query takes it.
    """

    name = "expectation"


def semiring_named(name: str, parameters: list[float]) -> Semiring:
    """Return the semiring that has this `name` and these `parameters()`."""
    return _BY_NAME[name](*parameters)


LOG, TROPICAL = Log(), Tropical()
