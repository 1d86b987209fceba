"""A small time-delay neural network (TDNN)."""

from collections.abc import Sequence

import torch
from audio import MELS
from torch import nn

STRIDE = 3  # frames for each step of the output
DILATIONS = 1, 2, 3, 2


def steps(frames: int) -> int:
    return -(-frames // STRIDE)


class TDNN(nn.Module):
    """Maps B utterances' features, each [frames, MELS], to scores [B, T, columns] and B lengths.

    An utterance's scores do not depend on its batch, so processes can share a batch in any way.
    """

    def __init__(self, columns: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(5 * MELS, width)
        self.layers = nn.ModuleList(Layer(width, dilation) for dilation in DILATIONS)
        self.norm, self.last = nn.LayerNorm(width), nn.Linear(width, columns)

    def forward(self, features: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        device = self.first.weight.device
        lengths = torch.tensor([steps(len(frames)) for frames in features], device=device)
        padded = nn.utils.rnn.pad_sequence(list(features), batch_first=True).to(device)
        windows = nn.functional.pad(padded, (0, 0, 2, 2)).unfold(1, 5, STRIDE)
        hidden = self.first(windows.flatten(2)).relu()
        is_real = torch.arange(hidden.shape[1], device=device) < lengths[:, None]
        for layer in self.layers:
            hidden = hidden + layer(hidden, is_real)
        return self.last(self.norm(hidden)), lengths


class Layer(nn.Module):
    """A convolution over three steps. As one matrix product it is faster on a CPU than Conv1d."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(3 * width, width)
        self.dilation = dilation

    def forward(self, hidden: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        now, reach = self.norm(hidden) * is_real[:, :, None], self.dilation
        padded = nn.functional.pad(now, (0, 0, reach, reach))
        context = torch.cat([padded[:, : -2 * reach], now, padded[:, 2 * reach :]], 2)
        return torch.relu(self.linear(context))
