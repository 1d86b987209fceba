"""What a sum over paths means. A semiring names a result; each back end picks its own numbers."""

from dataclasses import dataclass

from lattice.engine.arguments import number


@dataclass(frozen=True)
class Log:
    """The log of the summed probabilities of all paths."""


@dataclass(frozen=True)
class Leaky:
    """`Log`, where probability also leaks between any two states, as in Kaldi's leaky HMM.

    At every step, the last included, and before arcs or final weights apply,
    `alpha += coefficient * sum(alpha) * graph.leak`. Nothing is renormalised.
    """

    coefficient: float

    def __post_init__(self) -> None:
        number(self.coefficient, "coefficient", least=0)


@dataclass(frozen=True)
class Tropical:
    """The score of the best path, added up in float64. Ties are broken as in `best_path`."""


Semiring = Log | Leaky | Tropical
