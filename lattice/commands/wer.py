"""Count the word errors of hypotheses against references, as NIST's sclite does.

A file has a transcript on each line: alone, or named as in `name text` or `text (name)`.
"""

import argparse
import re
import unicodedata
from collections import Counter
from pathlib import Path

from lattice.commands import note, show
from lattice.commands.scoring.edits import Edit, align_words
from lattice.commands.scoring.pairs import LAYOUTS, read_pairs
from lattice.commands.speech.transcript import width_of
from lattice.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("references", type=Path, help="the right text")
    add("hypotheses", type=Path, help="the text to score")
    add("--align", action="store_true", help="show each line's alignment")
    add("--format", choices=LAYOUTS,
        help="`text`, `name text` or `text (name)` (default: as each file looks)")  # fmt: skip
    add("--characters", action="store_true", help="count characters, without the spaces")
    add("--keep-case", action="store_true", help="count a capital for a small letter as an error")
    add("--ignore-punctuation", action="store_true", help="all but apostrophes inside words")
    add("--encoding", help="of both files, such as gbk (default: Unicode)")


def run(options: argparse.Namespace) -> int:
    pairs = read_pairs(options.references, options.hypotheses, options.format, options.encoding)
    counts, wrong_lines = Counter[str](), 0
    for name, reference, hypothesis in pairs:
        edits = align_words(_units(reference, options), _units(hypothesis, options))
        counts.update(edit.kind for edit in edits)
        wrong_lines += any(edit.kind != " " for edit in edits)
        if options.align:
            show(f"{name}\n{_drawn(edits)}\n")
    errors, total = counts["S"] + counts["D"] + counts["I"], counts.total() - counts["I"]
    rate, units = ("CER", "characters") if options.characters else ("WER", "words")
    if not total:
        raise InputError(f"{options.references}: holds no {units}, so there is no error rate")
    show(
        f"{rate} {errors / total:.2%}: {errors} errors in {total} {units} ({counts['S']} "
        f"substituted, {counts['D']} deleted, {counts['I']} inserted); "
        f"{wrong_lines} of {len(pairs)} lines have errors\n"
    )
    has_stops = {any(re.search(r"\w[.,?!](\s|$)", pair[at]) for pair in pairs) for at in (1, 2)}
    if len(has_stops) == 2 and not options.ignore_punctuation:
        note("only one file has punctuation, which counts unless you pass --ignore-punctuation")
    return 0


def _units(text: str, options: argparse.Namespace) -> list[str]:
    text = unicodedata.normalize("NFC", text if options.keep_case else text.lower())
    if options.ignore_punctuation:
        text = re.sub(r"(?<!\w)'|'(?!\w)", " ", text.replace("\u2019", "'"))
        text = "".join(" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in text)
    return [*"".join(text.split())] if options.characters else text.split()


def _drawn(edits: list[Edit]) -> str:
    """Return rows of references, hypotheses and kinds, in columns, and wrapped at 100."""
    blocks, used = [["REF:", "HYP:", "    "]], 4
    for edit in edits:
        width = max(map(width_of, edit))
        if used > 4 and used + 1 + width > 100:
            blocks, used = [*blocks, ["REF:", "HYP:", "    "]], 4
        for row, cell in enumerate(each or "*" * width for each in edit):
            blocks[-1][row] += " " + cell + " " * (width - width_of(cell))
        used += 1 + width
    return "".join(f"{row.rstrip()}\n" for block in blocks for row in block)
