"""A training step of Parakeet TDT's predictor, joiner and loss, with and without `patch`.

Run it as `python -m benchmarks.patching`. It needs transformers and 4 GB. The weights are random,
which is the joint loss's worst case: it can leave out no unlikely tile.
"""

import copy
import sys
import time
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

from benchmarks.measure import best_times, header, megabytes, peak_bytes, row, use_one_heap
from lattice.compat.transformers import patch

SIZE, FRAMES, LABELS = 2, 158, 62


def step(model: Any, frames: torch.Tensor, labels: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Return the loss, and its gradient by the encoder's `frames`."""
    model.zero_grad()
    frames, mask = frames.clone().requires_grad_(), torch.ones(frames.shape[:2], dtype=torch.int64)
    encoded = ParakeetEncoderModelOutput(
        last_hidden_state=frames, pooler_output=frames, attention_mask=mask
    )
    tokens = torch.nn.functional.pad(labels, (1, 0), value=model.config.blank_token_id)
    loss = model(encoder_outputs=encoded, decoder_input_ids=tokens, labels=labels).loss
    loss.backward()
    assert frames.grad is not None
    return loss.item(), frames.grad


def main() -> None:
    use_one_heap()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.ParakeetTDTConfig(encoder_config={"num_hidden_layers": 0})
    theirs = transformers.ParakeetForTDT(config).train()
    models = {"transformers": theirs, "patched": patch(copy.deepcopy(theirs))}
    frames = torch.randn(SIZE, FRAMES, config.decoder_hidden_size)
    labels = torch.randint(3, config.blank_token_id, (SIZE, LABELS))
    works = [partial(step, each, frames, labels) for each in models.values()]
    (expected, wanted), (loss, gradient) = (work() for work in works)
    assert abs(loss / expected - 1) < 1e-5 and (gradient - wanted).norm() < 1e-3 * wanted.norm()

    sizes, times = [*map(peak_bytes, works)], best_times(works, 2, 0, time.process_time)
    classes = config.vocab_size + len(config.durations)
    print(header(f"Logits of {[SIZE, FRAMES, LABELS + 1, classes]}", "MB", "Seconds"))
    for name, size, seconds in zip(models, sizes, times, strict=True):
        print(row(name, megabytes(size), f"{seconds:.1f}"))
    if sizes[1] > sizes[0] / 10 or times[1] > times[0]:
        sys.exit("Missed a target")


if __name__ == "__main__":
    main()
