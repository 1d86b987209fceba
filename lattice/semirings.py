"""What a sum over paths means. One such value travels from a query to a kernel.

A semiring names a result. Each back end computes it in a number format of its own choice.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from lattice._checks import number

_BY_NAME: dict[str, type["Semiring"]] = {}


class Semiring:
    """The base of all semirings. A product of logs is always their sum, and `-inf` is zero."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _BY_NAME[cls.name] = cls

    @property
    def leak(self) -> float:
        """The coefficient of the leak between states, or 0 if there is none."""
        return 0.0

    def parameters(self) -> list[float]:
        """Return the arguments from which `semiring_named` makes this semiring again."""
        return []


class Selective(Semiring):
    """A semiring whose sum keeps one of its terms, so that a total is the score of one path."""

    def rank(self, logs: NDArray[Any]) -> NDArray[Any]:
        """Return a key for each log. A sum keeps the term with the highest key."""
        raise NotImplementedError


@dataclass(frozen=True)
class Log(Semiring):
    """The log of the summed probabilities of all paths.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    >>> lattice.total_score(torch.zeros(1, 3, 2), graph, semiring=Log()).exp()
    tensor([8.])
    """

    name = "log"


@dataclass(frozen=True)
class Leaky(Semiring):
    """`Log`, where probability also leaks between any two states, as in Kaldi's leaky HMM.

    At every step, the last included, and before arcs or final weights apply,
    `alpha += coefficient * sum(alpha) * graph.leak`. Nothing is renormalised.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0)], final=0)
    >>> lattice.total_score(torch.zeros(1, 1, 1), graph, semiring=Leaky(0.5)).exp()  # 1.5 * 1.5
    tensor([2.2500])
    """

    coefficient: float
    name = "leaky"

    def __post_init__(self) -> None:
        number(self.coefficient, "coefficient", least=0)

    @property
    def leak(self) -> float:
        return float(self.coefficient)

    def parameters(self) -> list[float]:
        return [self.leak]


@dataclass(frozen=True)
class Tropical(Selective):
    """The score of the best path, added up in float64. Ties are broken as in `best_path`.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    >>> lattice.total_score(torch.tensor([[[1.0, 2.0], [4.0, 3.0]]]), graph, semiring=Tropical())
    tensor([6.])
    """

    name = "tropical"

    def rank(self, logs: NDArray[Any]) -> NDArray[Any]:
        return logs


@dataclass(frozen=True)
class Expectation(Semiring):
    """`Leaky(coefficient)`, where each value also carries its derivative along a direction.

    The engine uses it for entropies, expected costs and second derivatives. No query takes it.
    """

    coefficient: float
    name = "expectation"

    @property
    def leak(self) -> float:
        return self.coefficient

    def parameters(self) -> list[float]:
        return [self.leak]


def semiring_named(name: str, parameters: list[float]) -> Semiring:
    """Return the semiring that has this `name` and these `parameters()`."""
    return _BY_NAME[name](*parameters)
