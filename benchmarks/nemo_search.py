"""NeMo's batched TDT searches around any predictor and joiner, without its training framework.

They need only its files: `pip install --no-deps nemo_toolkit==3.0.0`.
"""

import enum
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor

_PARTS = "nemo.collections.asr.parts"
_PACKAGES = (
    "nemo", "nemo.collections", "nemo.collections.asr", _PARTS, f"{_PARTS}.submodules",
    f"{_PARTS}.utils", "nemo.collections.common", "nemo.collections.common.parts",
)  # fmt: skip
_UNUSED = (
    "omegaconf", "nemo.utils", "nemo.core.utils.cuda_python_utils", f"{_PARTS}.submodules.ngram_lm",
    f"{_PARTS}.context_biasing.biasing_multi_model",
)  # fmt: skip


def _import_searches() -> tuple[Any, Any]:
    """Stand in for the packages' `__init__` files, and for what a search on a CPU never runs."""
    spec: Any = importlib.util.find_spec("nemo")
    for name in _PACKAGES:
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(spec.origin).parents[1].joinpath(*name.split(".")))]
    confidence = type("Confidence", (), {"_init_confidence_method": lambda *_, **__: None})
    sys.modules |= {name: MagicMock() for name in _UNUSED} | {
        "nemo.utils.enum": MagicMock(PrettyStrEnum=enum.Enum),
        "nemo.core.utils.optional_libs": MagicMock(CUDA_PYTHON_AVAILABLE=False),
        f"{_PARTS}.utils.asr_confidence_utils": MagicMock(ConfidenceMethodMixin=confidence),
    }
    sys.modules["omegaconf"].ListConfig = list  # type: ignore[attr-defined]
    sys.modules["omegaconf"].DictConfig = dict  # type: ignore[attr-defined]
    greedy = importlib.import_module(f"{_PARTS}.submodules.transducer_decoding")
    beam = importlib.import_module(f"{_PARTS}.submodules.tdt_malsd_batched_computer")
    return greedy.GreedyBatchedTDTLabelLoopingComputer, beam.ModifiedALSDBatchedTDTComputer


class _Model:
    """NeMo's decoder and joint in one. A state is a pair of tensors, with hypotheses on axis 0."""

    def __init__(self, predictor: Any, joiner: Any, blank: int, durations: list[int]) -> None:
        self.predictor, self.joiner = predictor, joiner
        self.num_extra_outputs = len(durations)
        self.num_classes_with_blank = blank + 1 + len(durations)
        self.zeros = [torch.zeros_like(each) for each in predictor(torch.tensor([blank]), None)[1]]
        self.project_encoder = self.project_prednet = torch.nn.Identity()

    def initialize_state(self, like: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.repeat(len(like), 1, 1) for each in self.zeros)

    def predict(self, tokens: Tensor, state: Any, **_: object) -> tuple[Tensor, Any]:
        output, state = self.predictor(tokens[:, 0], state)
        return output[:, None], state

    def joint_after_projection(self, frames: Tensor, outputs: Tensor) -> Any:
        return self.joiner(frames, outputs)[:, None]

    def batch_replace_states_all(self, src_states: Any, dst_states: Any, **_: object) -> None:
        for source, target in zip(src_states, dst_states, strict=True):
            target.copy_(source)

    def batch_replace_states_mask(self, src_states: Any, dst_states: Any, mask: Tensor) -> None:
        for source, target in zip(src_states, dst_states, strict=True):
            torch.where(mask[:, None, None], source, target, out=target)

    def batch_aggregate_states_beam(self, state: Any, size: int, beam: int, index: Tensor) -> Any:
        rows = (index + beam * torch.arange(size)[:, None]).flatten()
        return tuple(each.index_select(0, rows) for each in state)


def searches(
    predictor: Any, joiner: Any, blank: int, durations: list[int], beam_size: int
) -> dict[str, Callable[[Tensor, Tensor], list[list[int]]]]:
    """Return the greedy and the beam search, from frames and lengths to each sequence's tokens."""
    (greedy_kind, beam_kind), model = (
        _import_searches(),
        _Model(predictor, joiner, blank, durations),
    )
    options = {"blank_index": blank, "durations": durations, "max_symbols_per_step": 10}
    greedy = greedy_kind(model, model, allow_cuda_graphs=False, **options)
    beam = beam_kind(model, model, beam_size=beam_size, **options)

    def greedily(frames: Tensor, lengths: Tensor) -> list[list[int]]:
        found = greedy(frames, lengths)[0]
        rows = zip(found.transcript, found.current_lengths, strict=True)
        return [tokens[:count].tolist() for tokens, count in rows]

    def by_beam(frames: Tensor, lengths: Tensor) -> list[list[int]]:
        found = beam(frames, lengths)[0].to_hyps_list(score_norm=True)
        return [each.y_sequence.tolist() for each in found]

    return {"greedy": greedily, "beam": by_beam}
