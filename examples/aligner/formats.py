"""Word times as CTM, JSON and Praat's TextGrid."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from aligner.words import Word


class Alignment(NamedTuple):
    name: str
    channel: int
    seconds: float
    words: Sequence[Word]


def as_ctm(alignment: Alignment) -> str:
    """A line is `recording channel start duration word confidence`; `;;` would begin a comment."""
    name = re.sub(r"\s|^;", "_", alignment.name)
    return "".join(
        f"{name} {alignment.channel} {start:.3f} {end - start:.3f} {word} {score:.3f}\n"
        for word, start, end, score in alignment.words
    )


def as_json(alignment: Alignment) -> str:
    content = {
        "recording": alignment.name,
        "duration": round(alignment.seconds, 6),
        "words": [word._asdict() for word in alignment.words],
    }
    return json.dumps(content, ensure_ascii=False, indent=2) + "\n"


def as_textgrid(alignment: Alignment) -> str:
    """A tier's intervals must cover the whole recording, so pauses are empty ones."""
    seconds, intervals, now = round(alignment.seconds, 6), [], 0.0
    for word, start, end, _ in alignment.words:
        intervals += [(now, start, ""), (start, end, word.replace('"', '""'))]
        now = end
    intervals = [each for each in [*intervals, (now, seconds, "")] if each[0] < each[1]]
    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        "",
        "xmin = 0",
        f"xmax = {seconds:f}",
        "tiers? <exists>",
        "size = 1",
        "item []:",
        "    item [1]:",
        '        class = "IntervalTier"',
        '        name = "words"',
        "        xmin = 0",
        f"        xmax = {seconds:f}",
        f"        intervals: size = {len(intervals)}",
    ]
    for number, (start, end, text) in enumerate(intervals, start=1):
        lines += [
            f"        intervals [{number}]:",
            f"            xmin = {start:f}",
            f"            xmax = {end:f}",
            f'            text = "{text}"',
        ]
    return "\n".join(lines) + "\n"


FORMATS = {"ctm": as_ctm, "json": as_json, "textgrid": as_textgrid}
