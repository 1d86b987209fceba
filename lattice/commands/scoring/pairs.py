"""Reading references and hypotheses, and pairing their lines."""

import re
from pathlib import Path
from typing import NamedTuple

from lattice.commands import note
from lattice.commands.speech.transcript import COLOUR_CODE
from lattice.errors import InputError
from lattice.graphs.io.textfiles import LINE_END, read_text

_NAMED = {
    "trn": re.compile(r"(?P<text>.*)\((?P<name>[^()]+)\)\s*"),
    "kaldi": re.compile(r"\s*(?P<name>\S+)(?P<text>.*)"),
    "tsv": re.compile(r"(?P<name>[^\t]+)\t(?P<text>.*)"),
}
LAYOUTS = "lines", *_NAMED
_TIMED = ".ctm", ".stm", ".srt", ".vtt", ".json", ".jsonl", ".textgrid"


class Pair(NamedTuple):
    name: str
    reference: str
    hypothesis: str


def read_pairs(
    references: Path, hypotheses: Path, layout: str | None, encoding: str | None
) -> list[Pair]:
    """Named lines are paired by their names, and others by their places."""
    paths = references, hypotheses
    for path in paths:
        if layout is None and path.suffix.lower() in _TIMED:
            raise InputError(
                f"{path}: its times would count as words. Give plain text, as -o FILE.txt writes"
            )
    texts = [re.sub(COLOUR_CODE, "", read_text(path, encoding=encoding)) for path in paths]
    files = [LINE_END.split(re.sub(r"(\r\n?|\n)\Z", "", text)) for text in texts]
    layouts = [layout or _layout(path, lines) for path, lines in zip(paths, files, strict=True)]
    if layouts == ["lines", "lines"]:
        return _by_place(*files)

    # If one file has names, the other's first words must be names, whatever they look like.
    wanted, found = (
        _by_name(path, lines, "kaldi" if own == "lines" else own)
        for path, lines, own in zip(paths, files, layouts, strict=True)
    )
    if unknown := [name for name in found if name not in wanted]:
        raise InputError(
            f"{hypotheses} has a line named {unknown[0]!r}, but {references} has none. "
            "If the lines have no names, pass --format lines"
        )
    if missing := [name for name in wanted if name not in found]:
        note(f"{len(missing)} lines have no hypothesis and count as deleted, such as {missing[0]}")
    return [Pair(name, text, found.get(name, "")) for name, text in wanted.items()]


def _layout(path: Path, lines: list[str]) -> str:
    lines = [line for line in lines if line.strip()]
    if not lines:
        return "lines"
    if all(map(_NAMED["trn"].fullmatch, lines)):
        return "trn"
    # Tabs that only part words or end lines name nothing.
    if all(line.count("\t") == 1 for line in lines) and any("\t" in x.strip() for x in lines):
        return "tsv"
    firsts = [line.split()[0] for line in lines]
    if not all(re.search(r"[\d_]", each) for each in firsts):
        return "lines"
    if any(re.fullmatch(r"\W*\d+([.,:]\d+)*(st|nd|rd|th|s)?\W*", each) for each in firsts):
        raise InputError(
            f"{path}: its lines begin with numbers such as {firsts[0]}. Pass --format kaldi if "
            "those are names, or --format lines if they are words"
        )
    return "kaldi"


def _by_name(path: Path, lines: list[str], layout: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        if not (match := _NAMED[layout].fullmatch(line)):
            raise InputError(f"{path}: line {number} has no name where {layout} has it")
        if (name := match["name"].strip()) in named:
            raise InputError(
                f"{path}: line {number} is the second that is named {name!r}. "
                "If the lines have no names, pass --format lines"
            )
        if layout == "trn" and re.search(r"\{[^{}]*/[^{}]*\}", line):
            raise InputError(
                f"{path}: line {number} has alternatives in braces, which are not read"
            )
        named[name] = match["text"]
    return named


def _by_place(wanted: list[str], found: list[str]) -> list[Pair]:
    """A blank line is an empty transcript, unless the files pair up only without such lines."""
    sizes = len(wanted), len(found)
    if not "".join(wanted[min(sizes) :] + found[min(sizes) :]).strip():
        wanted, found = wanted[: min(sizes)], found[: min(sizes)]
    else:
        wanted, found = ([line for line in each if line.strip()] for each in (wanted, found))
        if min(len(wanted), len(found)) <= 1:  # One recording, whose text may be wrapped.
            wanted, found = [" ".join(wanted)], [" ".join(found)]
        elif len(wanted) != len(found):
            raise InputError(
                "there are {} lines of references, but {} of hypotheses".format(*sizes)
            )
    pairs = enumerate(zip(wanted, found, strict=True), start=1)
    return [Pair(f"line {number}", *pair) for number, pair in pairs if "".join(pair).strip()]
