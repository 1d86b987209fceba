"""Word errors, model rows and time of `TransducerDecoder` with NVIDIA's Parakeet TDT, beside NeMo.

Run it as `python -m benchmarks.transducer_search DATA`, with the folder of the test data. It
downloads the model, of 2.5 GB. NeMo's rows appear if `benchmarks/nemo_search.py` finds it.
"""

import argparse
import importlib.util
import json
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, ParakeetForTDT

from benchmarks import nemo_search
from benchmarks.measure import header, limit, row
from lattice.decode import LanguageModel, TransducerDecoder, word_errors

MODEL = "nvidia/parakeet-tdt-0.6b-v3"

Search = Callable[[Tensor, Tensor, list[list[str]]], list[str]]


class Counted:
    """A predictor or a joiner, and the rows and the seconds of its calls."""

    def __init__(self, function: Callable[[Tensor, Any], Any]) -> None:
        self.function, self.rows, self.seconds = function, 0, 0.0

    def __call__(self, first: Tensor, second: Any) -> Any:
        begin = time.process_time()
        result = self.function(first, second)
        self.rows, self.seconds = self.rows + len(first), self.seconds + time.process_time() - begin
        return result


def load() -> tuple[Any, Counted, Counted]:
    """Return the configuration, the predictor and the joiner. The encoder's weights stay unread."""
    with torch.device("meta"):
        model: Any = ParakeetForTDT(AutoConfig.from_pretrained(MODEL))
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        names = [each for each in model.state_dict() if each.startswith(("decoder.", "joint."))]
        weights = {name: file.get_tensor(name).clone() for name in names}
    model.eval().load_state_dict(weights, strict=False, assign=True)
    parts = model.decoder

    def swapped(state: Any) -> Any:
        return state and tuple(each.transpose(0, 1).contiguous() for each in state)

    def predictor(tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        output, state = parts.lstm(parts.embedding(tokens[:, None]), swapped(state))
        return parts.decoder_projector(output[:, 0]), swapped(state)

    return model.config, Counted(predictor), Counted(lambda f, g: model.joint(g, f))


def words_of(text: str) -> list[str]:
    """Return the words as LibriSpeech writes them."""
    words = re.sub(r"[^A-Z']", " ", text.upper()).split()
    return [{"MR": "MISTER", "MRS": "MISSUS"}.get(word, word) for word in words]


def searches(
    config: Any, predictor: Counted, joiner: Counted, lm: LanguageModel
) -> dict[str, Search]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def ours(
        is_greedy: bool, has_hotwords: bool = False, lm: LanguageModel | None = None
    ) -> Search:
        decoder = TransducerDecoder(predictor, joiner, tokenizer, lm, durations=config.durations)
        search = decoder.greedy if is_greedy else decoder
        return lambda frames, lengths, lists: [
            each[0].text for each in search(frames, lengths, hotwords=lists * has_hotwords)
        ]

    def theirs(search: Callable[[Tensor, Tensor], list[list[int]]]) -> Search:
        return lambda frames, lengths, _: tokenizer.batch_decode(
            search(frames, lengths), group_tokens=False
        )

    found = {}
    if importlib.util.find_spec("nemo"):
        nemo = nemo_search.searches(predictor, joiner, config.blank_token_id, config.durations, 4)
        found = {f"NeMo, {name}": theirs(search) for name, search in nemo.items()}
    return found | {
        "greedy": ours(True),
        "beam": ours(False),
        "greedy, hotwords": ours(True, True),
        "beam, hotwords": ours(False, True),
        "beam, 4-gram": ours(False, lm=lm),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--batch", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder = options.data / "librispeech"
    frames = {
        name: torch.tensor(each).float() for name, each in np.load(folder / "parakeet.npz").items()
    }
    clips = list(map(json.loads, (folder / "transcripts.jsonl").read_text().splitlines()))
    clips.sort(key=lambda clip: len(frames[clip["id"]]))
    batches = []
    for first in range(0, len(clips), options.batch):
        some = clips[first : first + options.batch]
        own = [frames[clip["id"]] for clip in some]
        padded, lengths = (
            nn.utils.rnn.pad_sequence(own, batch_first=True),
            torch.tensor([*map(len, own)]),
        )
        batches.append(
            (padded, lengths, [[word.lower() for word in clip["hotwords"]] for clip in some])
        )
    config, predictor, joiner = load()
    ways = searches(
        config, predictor, joiner, LanguageModel(options.data / "language/books4.arpa.gz")
    )

    best, texts, rows = dict.fromkeys(ways, (math.inf, 0.0)), {}, {}
    for name, search in list(ways.items()) * options.rounds:
        predictor.rows = joiner.rows = 0
        predictor.seconds = joiner.seconds = 0.0
        begin = time.process_time()
        texts[name] = [text for batch in batches for text in search(*batch)]
        seconds = time.process_time() - begin
        best[name] = min(best[name], (seconds, 1 - (predictor.seconds + joiner.seconds) / seconds))
        rows[name] = predictor.rows, joiner.rows

    print(
        header(
            "Search",
            "Errors",
            "Rare words",
            "Empty",
            "Predictor rows",
            "Joiner rows",
            "CPU s",
            "Outside the model",
        )
    )
    errors = {}
    for name, (seconds, share) in best.items():
        pairs = list(zip(map(words_of, texts[name]), clips, strict=True))
        errors[name] = sum(word_errors(words, clip["text"]) for words, clip in pairs)
        rare = sum(word in words for words, clip in pairs for word in clip["rare"])
        counts = (f"{each:,}" for each in rows[name])
        print(
            row(
                name,
                errors[name],
                rare,
                texts[name].count(""),
                *counts,
                f"{seconds:.2f}",
                f"{share:.0%}",
            )
        )
    print("\n" + header("Measure", "Value", "At most"))
    limit("Errors of the beam", errors["beam"], 41)
    limit("With hotwords", errors["beam, hotwords"], 34)
    limit("The beam's share of time outside the model", best["beam"][1], 0.1)
    if "NeMo, beam" in ways:
        differing = sum(a != b for a, b in zip(texts["greedy"], texts["NeMo, greedy"], strict=True))
        limit("Greedy texts that are not NeMo's", differing, 0)
        for at, part in enumerate(["predictor", "joiner"]):
            limit(
                f"The beam's {part} rows, of NeMo's", rows["beam"][at] / rows["NeMo, beam"][at], 0.7
            )
        for name, speed in ("greedy", 1.25), ("beam", 1.5):
            limit(
                f"Time of NeMo's, {name}",
                best[name][0] / best[f"NeMo, {name}"][0],
                round(1 / speed, 3),
            )


if __name__ == "__main__":
    main()
