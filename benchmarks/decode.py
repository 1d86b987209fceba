"""Word errors, speed and memory of `lattice.decode` on real speech, beside other decoders.

    LATTICE_TEST_DATA=DIR python -m benchmarks.decode

A peer is left out unless installed: `pip install ctc-beam-decoder flashlight-text ufal-kenlm`,
beside torchaudio for flashlight. It fails if a figure is worse than its floor.
"""

import argparse
import gzip
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from benchmarks.measure import best_times, header, milliseconds, row
from lattice.align import forced_align
from lattice.decode import Decoder, LanguageModel, ctc_decoder, word_errors

MOST_ERRORS = {"lattice": 99, "lattice, hotwords": 76, "lattice, a 6-gram of letters": 118}
MOST_ERRORS |= {"lattice, no language model, rare words at a weight of 100": 127}
FASTER_THAN = {"ctc-beam-decoder": 6, "ctc-beam-decoder, hotwords": 5, "flashlight": 30}
MOST_OF_KENLM, MOST_BYTES, MOST_FOR_TEN_TIMES, MOST_LATE_OVER_EARLY = 3, 30, 12, 1.5
FRAMES_IN_AN_HOUR, CHUNK = 180_000, 25

LOAD = """
import ctypes, re, sys, time
from lattice.decode import LanguageModel
def resident():
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[0])
before, begin = resident(), time.perf_counter()
model = LanguageModel(sys.argv[1])
"word" in model
print(time.perf_counter() - begin, resident() - before)
"""
"""For a new process: loading again would find a small model's memory mapped, but not a large's."""

failures: list[str] = []


class Clip(NamedTuple):
    log_probs: torch.Tensor  # [1, T, C]
    words: list[str]
    hotwords: list[str]
    rare: list[str]


Transcriber = Callable[[Clip], list[str]]


def require(holds: bool, what: str) -> None:
    failures.extend([what] * (not holds))


def installed(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError):
        print(f"{name} is not installed, and is left out.", file=sys.stderr)
        return None


def read_clips(folder: Path) -> list[Clip]:
    logits, lines = np.load(folder / "logits.npz"), (folder / "transcripts.jsonl").read_text()
    return [
        Clip(
            torch.tensor(logits[each["id"]])[None].float().log_softmax(2),
            each["text"].split(),
            each["hotwords"],
            each["rare"],
        )
        for each in map(json.loads, lines.splitlines())
    ]


def peers(tokens: list[str], arpa: Path, words: list[str]) -> dict[str, Transcriber]:
    found: dict[str, Transcriber] = {}
    if module := installed("ctc_beam_decoder"):
        labels = [{"<pad>": "", "|": " "}.get(token, token) for token in tokens]
        decode = module.build_ctcdecoder(labels, str(arpa)).decode
        found["ctc-beam-decoder"] = lambda clip: decode(clip.log_probs[0].numpy()).split()
        found["ctc-beam-decoder, hotwords"] = lambda clip: decode(
            clip.log_probs[0].numpy(), hotwords=clip.hotwords
        ).split()
    if installed("flashlight.lib.text") and (module := installed("torchaudio.models.decoder")):
        spelled = [f"{word} {' '.join(word)} |\n" for word in words if set(word) <= set(tokens)]
        (lexicon := arpa.with_name("lexicon")).write_text("".join(spelled))
        weights = {"lm_weight": 0.5 * np.log(10), "word_score": 1.5}
        search = module.ctc_decoder(str(lexicon), tokens, str(arpa), blank_token="<pad>", **weights)
        found["flashlight"] = lambda clip: search(clip.log_probs)[0][0].words
    return found


def compare(clips: list[Clip], decoders: dict[str, Transcriber], rounds: int) -> None:
    def everything(decode: Transcriber) -> list[list[str]]:
        return list(map(decode, clips))

    errors = {
        name: sum(map(word_errors, everything(decode), (clip.words for clip in clips)))
        for name, decode in decoders.items()
    }
    works = [partial(everything, decode) for decode in decoders.values()]
    seconds = dict(zip(decoders, best_times(works, rounds, timer=time.process_time), strict=True))
    print(header("Decoder", "Word errors", "ms", "Over lattice's time"))
    for name in decoders:
        ratio = seconds[name] / seconds["lattice, hotwords" if "hotwords" in name else "lattice"]
        shown = "" if name.startswith("lattice") else f"{ratio:.1f}x"
        print(row(name, errors[name], milliseconds(seconds[name]), shown))
        require(ratio >= FASTER_THAN.get(name, 0), f"the speed beside {name}")
        require(errors[name] <= MOST_ERRORS.get(name, errors[name]), f"the errors of {name}")


def confidences(clips: list[Clip], decoder: Decoder) -> None:
    """A word counts as right if leaving it out would add an error."""
    is_right, ours, means = [], [], []
    for clip in clips:
        ((best,),) = decoder(clip.log_probs)
        frames = forced_align(clip.log_probs, [best.output_labels])[1][0].exp()
        errors = word_errors(best.words, clip.words)
        for at, (start, end) in enumerate(best.spans):
            is_right.append(
                word_errors(best.words[:at] + best.words[at + 1 :], clip.words) > errors
            )
            means.append(frames[start:end].mean().item())
        ours += best.confidences
    right = np.array(is_right)
    area, plain = (
        mannwhitneyu(each[right], each[~right])[0] / right.sum() / (~right).sum()
        for each in np.array([ours, means])
    )
    print(row("Area under the ROC curve: confidences", f"{area:.3f}"))
    print(row("The same: mean frame probability", f"{plain:.3f}"))
    require(area > plain, "confidences")


def long_audio(clips: list[Clip], decoder: Decoder, rounds: int) -> None:
    once = torch.cat([clip.log_probs for clip in clips], 1)
    tenfold = once.repeat(1, 10, 1)
    short, long = best_times(
        [partial(decoder, once), partial(decoder, tenfold)], rounds, timer=time.process_time
    )
    print(row("Ten times the audio, as one sequence", f"{long / short:.1f}x the time"))
    require(long <= MOST_FOR_TEN_TIMES * short, "ten times the audio")

    stream, seconds = decoder.stream(), []
    for _ in range(-(-FRAMES_IN_AN_HOUR // once.shape[1])):
        begin = time.thread_time()
        for chunk in once[0].split(CHUNK):
            stream.feed(chunk)
        seconds.append((time.thread_time() - begin) / once.shape[1])
    early, late = min(seconds[:3]), min(seconds[-3:])
    each = f"{early * 1e6:.1f} µs early, {late * 1e6:.1f} µs late"
    print(row(f"A frame of an hour's stream, in chunks of {CHUNK}", each))
    require(late <= MOST_LATE_OVER_EARLY * early, "an hour's stream")


def tenfold_model(text: str) -> str:
    """Return ten copies of a model in one, each with words of its own."""
    head, *sections = re.split(r"(?m)^(\\\d+-grams:|\\end\\)\n", text)
    parts = [re.sub(r"=(\d+)", r"=\g<1>0", head)]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        marked = re.sub(r"(?<=[^\d\s])(?=\s)", "\0", body)
        parts += [title, body, *(marked.replace("\0", letter) for letter in "bcdfghjkl" if body)]
    return "\n".join(parts)


def loading(arpa: Path, rounds: int) -> None:
    text, kenlm = arpa.read_text(), installed("kenlm")
    ngrams = sum(map(int, re.findall(r"ngram \d+=(\d+)", text[:999])))
    works = [partial(LanguageModel, arpa), *([partial(kenlm.Model, str(arpa))] if kenlm else [])]
    ours, *theirs = best_times(works, rounds)
    print(row(f"Loading {ngrams:,} n-grams", f"{ours:.2f} s"))
    for seconds in theirs:
        print(row("The same in KenLM", f"{seconds:.2f} s"))
        require(ours <= MOST_OF_KENLM * seconds, "loading beside KenLM")
    if sys.platform != "linux":
        return
    (large := arpa.with_name("large.arpa")).write_text(tenfold_model(text))
    runs = [
        subprocess.check_output([sys.executable, "-c", LOAD, path]).split()
        for path in [arpa, large] * min(rounds, 3)
    ]
    (small, size), (tenfold, _) = np.array(runs, float).reshape(-1, 2, 2).min(0)
    print(row("Memory for each n-gram", f"{size / ngrams:.0f} bytes"))
    require(size <= MOST_BYTES * ngrams, "memory for each n-gram")
    print(row("Loading ten times the n-grams", f"{tenfold / small:.1f}x the time"))
    require(tenfold <= MOST_FOR_TEN_TIMES * small, "ten times the n-grams")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if not (folder := os.environ.get("LATTICE_TEST_DATA")):
        sys.exit("Set LATTICE_TEST_DATA to the folder that holds librispeech/ and language/.")
    torch.set_num_threads(1)
    clips = read_clips(Path(folder, "librispeech"))
    tokens = Path(folder, "librispeech/tokens.txt").read_text().split()
    with tempfile.TemporaryDirectory() as scratch:
        arpa = Path(scratch, "lm.arpa")
        arpa.write_bytes(gzip.decompress(Path(folder, "language/books4.arpa.gz").read_bytes()))
        lm = LanguageModel(arpa)
        decoder, plain = ctc_decoder(tokens, lm), ctc_decoder(tokens)
        sentences = Path(folder, "language/sentences.txt").read_text().splitlines()
        letters = LanguageModel.estimate([list(each.replace(" ", "|")) for each in sentences], 6)
        spelling = ctc_decoder(tokens, letters, lm_unit="token")
        eager = ctc_decoder(tokens, hotword_weight=100)
        ours: dict[str, Transcriber] = {
            "lattice, no language model": lambda clip: plain(clip.log_probs)[0][0].words,
            "lattice, no language model, rare words at a weight of 100": (
                lambda clip: eager(clip.log_probs, hotwords=clip.rare)[0][0].words
            ),
            "lattice, a 6-gram of letters": lambda clip: spelling(clip.log_probs)[0][0].words,
            "lattice": lambda clip: decoder(clip.log_probs)[0][0].words,
            "lattice, 10 best": lambda clip: decoder(clip.log_probs, nbest=10)[0][0].words,
            "lattice, hotwords": (
                lambda clip: decoder(clip.log_probs, hotwords=clip.hotwords)[0][0].words
            ),
        }
        compare(clips, ours | peers(tokens, arpa, lm.words), rounds)
        print(f"\n{header('Measure', 'Result')}")
        confidences(clips, decoder)
        long_audio(clips, decoder, rounds)
        loading(arpa, rounds)
    sys.exit(f"Worse than the floor: {'; '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
