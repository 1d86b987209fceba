"""Word times as CTM, JSON and Praat's TextGrid."""

import json
import re
from typing import NamedTuple

from anyascii import anyascii

from aligner.spelling import without_punctuation
from aligner.words import Timing


class Alignment(NamedTuple):
    name: str
    channel: int
    seconds: float
    timing: Timing
    language: str
    is_verbatim: bool  # whether CTM keeps the words and the name as they are written


def as_ctm(alignment: Alignment) -> str:
    """A line is `recording channel start duration word confidence`; `;;` would begin a comment.

    NIST's tools allow no punctuation in a name or a word, and no digits in an English word.
    """
    name, words = re.sub(r"\s|^;", "_", alignment.name), alignment.timing.words
    if not alignment.is_verbatim:
        name = re.sub(r"[^\w-]", "_", anyascii(alignment.name)) or "_"
        words = [w._replace(word=without_punctuation(w.word, alignment.language)) for w in words]
    return "".join(
        f"{name} {alignment.channel} {start:.3f} {end - start:.3f} {word} {score:.3f}\n"
        for word, start, end, score in words
    )


def as_json(alignment: Alignment) -> str:
    content = {
        "recording": alignment.name,
        "duration": round(alignment.seconds, 6),
        "words": [word._asdict() for word in alignment.timing.words],
        "skipped": [each._asdict() for each in alignment.timing.skipped],
        "untranscribed": [each._asdict() for each in alignment.timing.untranscribed],
    }
    return json.dumps(content, ensure_ascii=False, indent=2) + "\n"


def as_textgrid(alignment: Alignment) -> str:
    """A tier's intervals must cover the whole recording, so pauses are empty ones."""
    seconds, intervals, now = round(alignment.seconds, 6), [], 0.0
    for word, start, end, _ in alignment.timing.words:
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
