"""How well `align_segments` copes with flawed transcripts, and its time and memory for an hour.

Run it as `python -m benchmarks.segments`, with LATTICE_TEST_DATA set. It joins a model's scores of
LibriSpeech clips end to end, spoils their transcript, and fails if a target is missed.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measure import header, megabytes, peak_bytes, row
from lattice.align import TokenSpan, align_segments, forced_align, merge_tokens

NEAR = 10
"""Frames: 0.2 s."""

HOUR = 180_000
MOST_MISPLACED, MOST_TIME, MOST_BYTES = 0.01, 3, 1e9


class Clip(NamedTuple):
    log_probs: torch.Tensor  # [T, C]
    spans: list[TokenSpan]  # from aligning it alone


class Corpus(NamedTuple):
    clips: list[Clip]
    others: list[list[int]]  # sentences that no clip has
    space: int


class Flaws(NamedTuple):
    name: str
    missing: int = 0  # runs of clips that the transcript lacks, besides the first and the last
    unspoken: int = 0  # runs of sentences that are put in
    run: int = 1
    words: int | None = None  # if given, sentences are cut to so many words
    repeated: int = 0  # clips that are spoken twice or three times running
    is_judged: bool = True


CASES = (
    Flaws("None"),
    Flaws("Sentences missing and unspoken", missing=6, unspoken=8),
    Flaws("The same, in runs of 8", missing=2, unspoken=3, run=8),
    Flaws("The same, with sentences repeated", missing=6, unspoken=8, repeated=6),
    Flaws("Lines of 5 words", missing=20, unspoken=25, words=5),
    Flaws("Lines of 2 words", missing=40, unspoken=50, words=2, is_judged=False),
)


class Problem(NamedTuple):
    log_probs: torch.Tensor
    segments: list[list[int]]
    truth: list[list[int] | None]  # each token's first frame, or None if the segment is unspoken


class Errors(NamedTuple):
    spoken: int
    skipped: int  # of those
    unspoken: int
    kept: int  # of those
    tokens: int
    misplaced: int  # of those, the skipped ones included


def read_corpus(data: Path) -> Corpus:
    folder = data / "librispeech"
    column = {token: at for at, token in enumerate((folder / "tokens.txt").read_text().split())}

    def encode(text: str) -> list[int]:
        return [column[letter] for letter in "|".join(text.upper().split())]

    clips, logits = [], np.load(folder / "logits.npz")
    for line in map(json.loads, (folder / "transcripts.jsonl").read_text().splitlines()):
        log_probs = torch.from_numpy(logits[line["id"]]).float().log_softmax(1)
        labels, scores = forced_align(log_probs[None], [encode(line["text"])])
        clips.append(Clip(log_probs, merge_tokens(labels[0], scores[0])))
    others = (data / "language/sentences.txt").read_text().splitlines()
    return Corpus(clips, [encode(each) for each in others], column["|"])


def _lines(tokens: list[int], space: int, words: int | None) -> list[slice]:
    """Cut a sentence after every so many words. The last line takes what is left over."""
    spaces = [at for at, token in enumerate(tokens) if token == space]
    cuts = spaces[words - 1 : len(spaces) + 1 - words : words] if words else []
    return [slice(a + 1, b) for a, b in zip([-1, *cuts], [*cuts, len(tokens)], strict=True)]


def make_problem(corpus: Corpus, flaws: Flaws, seed: int, frames: int = 0) -> Problem:
    """Join all the clips in a random order, and again until there are so many `frames`."""
    rng, clips, rounds = np.random.default_rng(seed), list[Clip](), 0
    while not clips or sum(len(clip.log_probs) for clip in clips) < frames:
        times = np.ones(len(corpus.clips), int)
        times[: flaws.repeated] = rng.integers(2, 4, flaws.repeated)
        order = np.repeat(rng.permutation(len(times)), rng.permutation(times))
        clips, rounds = clips + [corpus.clips[at] for at in order], rounds + 1
    lines, now = list[tuple[list[int], list[int] | None]](), 0
    for log_probs, spans in clips:
        tokens, starts = [span.token for span in spans], [now + span.start for span in spans]
        lines += [(tokens[at], starts[at]) for at in _lines(tokens, corpus.space, flaws.words)]
        now += len(log_probs)
    if flaws.missing:
        firsts = rng.integers(len(lines), size=flaws.missing * rounds)
        missing = {0, len(lines) - 1, *(firsts[:, None] + np.arange(flaws.run)).flat}
        # Where one of two equal sentences is missing, nothing says which.
        missing -= {at for at in missing if _is_repeated(lines, at)}
        lines = [line for at, line in enumerate(lines) if at not in missing]
    for at in rng.integers(len(lines) + 1, size=flaws.unspoken * rounds):
        for other in rng.integers(len(corpus.others), size=flaws.run):
            tokens = corpus.others[other]
            lines.insert(at, (tokens[_lines(tokens, corpus.space, flaws.words)[0]], None))
    joined = torch.cat([clip.log_probs for clip in clips])
    return Problem(joined, [tokens for tokens, _ in lines], [starts for _, starts in lines])


def _is_repeated(lines: list[tuple[list[int], list[int] | None]], at: int) -> bool:
    nearby = [tokens for tokens, _ in lines[max(at - 1, 0) : at + 2]]
    return at < len(lines) and nearby.count(lines[at][0]) > 1


def count_errors(problem: Problem, found: list[list[TokenSpan] | None]) -> Errors:
    pairs = list(zip(problem.truth, found, strict=True))
    spoken = [(starts, spans) for starts, spans in pairs if starts is not None]
    near = sum(
        abs(span.start - start) <= NEAR
        for starts, spans in spoken
        if spans is not None
        for start, span in zip(starts, spans, strict=True)
    )
    tokens = sum(len(starts) for starts, _ in spoken)
    return Errors(
        spoken=len(spoken),
        skipped=sum(spans is None for _, spans in spoken),
        unspoken=len(pairs) - len(spoken),
        kept=sum(starts is None and spans is not None for starts, spans in pairs),
        tokens=tokens,
        misplaced=tokens - near,
    )


def strictly(problem: Problem) -> list[list[TokenSpan] | None]:
    """Return `forced_align` of the whole transcript, by segment."""
    targets = [token for segment in problem.segments for token in segment]
    labels, scores = forced_align(problem.log_probs[None], [targets])
    spans = iter(merge_tokens(labels[0], scores[0]))
    return [[next(spans) for _ in segment] for segment in problem.segments]


def _measured(
    align: Callable[[Problem], list[list[TokenSpan] | None]], problem: Problem
) -> tuple[Errors, float, float]:
    """Return the errors, the CPU seconds and the peak bytes."""
    found, begin = [], time.process_time()
    peak = peak_bytes(lambda: found.append(align(problem)))
    return count_errors(problem, found[0]), time.process_time() - begin, peak


def _cells(ours: Errors, strict: Errors) -> list[str]:
    shares = (f"{each.misplaced / each.tokens:.2%}" for each in (ours, strict))
    return [f"{ours.skipped} of {ours.spoken}", f"{ours.kept} of {ours.unspoken}", *shares]


def is_good(errors: Errors) -> bool:
    return errors.skipped == errors.kept == 0 and errors.misplaced <= MOST_MISPLACED * errors.tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="the recordings of each kind")
    options = parser.parse_args()
    if not os.environ.get("LATTICE_TEST_DATA"):
        sys.exit("LATTICE_TEST_DATA is not set")
    torch.set_num_threads(1)
    corpus, missed = read_corpus(Path(os.environ["LATTICE_TEST_DATA"])), []

    def leniently(problem: Problem) -> list[list[TokenSpan] | None]:
        return align_segments(problem.log_probs, problem.segments)

    print(header("Flaws", "Spoken, but skipped", "Unspoken, but kept", "Misplaced", "Strictly"))
    for flaws in CASES:
        problems = [make_problem(corpus, flaws, seed) for seed in range(options.seeds)]
        ours, strict = (
            Errors(*np.sum([count_errors(each, align(each)) for each in problems], 0).tolist())
            for align in (leniently, strictly)
        )
        print(row(flaws.name, *_cells(ours, strict)), flush=True)
        missed += [flaws.name] * (flaws.is_judged and not is_good(ours))
    hour = make_problem(corpus, CASES[1], 0, HOUR)
    (ours, seconds, peak), (strict, strict_seconds, strict_peak) = (
        _measured(align, hour) for align in (leniently, strictly)
    )
    print(row(f"{CASES[1].name}, an hour", *_cells(ours, strict)), end="\n\n")
    size = f"T={len(hour.log_probs)} U={sum(map(len, hour.segments))}"
    print(header(size, "Seconds", "Peak MB"))
    print(row("`align_segments`", f"{seconds:.1f}", megabytes(peak)))
    print(row("`forced_align`", f"{strict_seconds:.1f}", megabytes(strict_peak)))
    if not is_good(ours) or seconds > MOST_TIME * strict_seconds or peak > MOST_BYTES:
        missed.append("an hour")
    if missed:
        sys.exit(f"Missed the targets of: {', '.join(missed)}")


if __name__ == "__main__":
    main()
