"""Timed words as text, JSON, CTM, Praat's TextGrid, SubRip and WebVTT."""

import html
import json
import os
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pysubs2
import webvtt
from anyascii import anyascii
from praatio.utilities.textgrid_io import getTextgridAsStr

from lattice.commands.speech.sound import Recording
from lattice.commands.speech.spelling import without_punctuation
from lattice.commands.speech.subtitles import make_cues
from lattice.commands.speech.timing import Timing, running_text
from lattice.errors import InputError

_SUBRIP_MARKUP = re.compile(r"<(?=[ /]*[a-zA-Z]|[^>]*>)|\\(?=[Nnh])|&(?=#?\w+;)|--(?=>)")
"""SubRip has no escapes. An invisible word joiner after these keeps players from obeying them."""
_WIDE_BRACES = str.maketrans("{}", "\uff5b\uff5d")
"""Players hide what stands in braces, with a word joiner too."""


class Result(NamedTuple):
    """What was found in one recording."""

    name: str
    seconds: float
    timing: Timing
    channel: int
    language: str
    is_verbatim: bool  # whether CTM keeps the words and the name as they are written

    @classmethod
    def of(cls, name: str, recording: Recording, timing: Timing, options: Namespace) -> "Result":
        name, channel = _in_unicode(name), options.channel or 1
        return cls(name, recording.seconds, timing, channel, options.language, options.verbatim)


def _in_unicode(name: str) -> str:
    """A file's name may be any bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def as_text(result: Result) -> str:
    return running_text(result.timing.words) + "\n"


def ctm_name(name: str, is_verbatim: bool) -> str:
    """NIST's tools allow only ASCII without punctuation, and `;;` would begin a comment."""
    name = _in_unicode(name)
    return (
        re.sub(r"\s|^;", "_", name)
        if is_verbatim
        else re.sub(r"[^\w-]", "_", anyascii(name)) or "_"
    )


def require_ctm_names(files: dict[str, Path], is_verbatim: bool) -> None:
    """Two recordings of one name would be one to whatever reads the file. sclite ignores case."""
    seen: dict[str, Path] = {}
    for name, path in files.items():
        own = ctm_name(name, is_verbatim)
        if (other := seen.setdefault(own.lower(), path)) != path:
            advice = "rename one, or pass -o FOLDER/" + " or --verbatim" * (not is_verbatim)
            raise InputError(f"{other} and {path} would both be {own} in CTM: {advice}")


def as_ctm(result: Result) -> str:
    """A line is `recording channel start duration word confidence`.

    NIST's tools allow no punctuation in a word, and no digits in an English one.
    """
    name, words = ctm_name(result.name, result.is_verbatim), result.timing.words
    if not result.is_verbatim:
        words = [w._replace(word=without_punctuation(w.word, result.language)) for w in words]
    return "".join(
        f"{name} {result.channel} {start:.3f} {end - start:.3f} {word} {score:.3f}\n"
        for word, start, end, score, _ in words
        if word
    )


def as_json(result: Result) -> str:
    return _dumped(_record(result))


def _dumped(content: object) -> str:
    return json.dumps(content, ensure_ascii=False, indent=2) + "\n"


def _record(result: Result) -> dict[str, Any]:
    words, skipped, untranscribed = result.timing
    return {
        "recording": result.name,
        "duration": round(result.seconds, 6),
        "text": running_text(words),
        "words": [
            {"word": w.word, "start": w.start, "end": w.end, "score": w.score} for w in words
        ],
        "skipped": [each._asdict() for each in skipped],
        "untranscribed": [each._asdict() for each in untranscribed],
    }


def as_textgrid(result: Result) -> str:
    entries = [(word.start, word.end, word.word) for word in result.timing.words]
    span = {"xmin": 0, "xmax": round(result.seconds, 6)}
    tier = {"class": "IntervalTier", "name": "words", "entries": entries, **span}
    return str(getTextgridAsStr({"tiers": [tier], **span}, "long_textgrid", True))


def as_srt(result: Result) -> str:
    file = pysubs2.SSAFile()
    for start, end, lines in make_cues(result.timing.words, result.seconds):
        text = _SUBRIP_MARKUP.sub("\\g<0>\u2060", "\n".join(lines)).translate(_WIDE_BRACES)
        file.append(pysubs2.SSAEvent(round(start * 1000), round(end * 1000), text=text))
    return str(file.to_string("srt", keep_ssa_tags=True))


def as_vtt(result: Result) -> str:
    captions = [
        webvtt.Caption(_stamp(start), _stamp(end), [html.escape(each, False) for each in lines])
        for start, end, lines in make_cues(result.timing.words, result.seconds)
    ]
    return str(webvtt.WebVTT(captions=captions).content)


def _stamp(seconds: float) -> str:
    return "{:02}:{:02}:{:02}.{:03}".format(*pysubs2.time.ms_to_times(round(seconds * 1000)))


FORMATS: dict[str, Callable[[Result], str]] = {
    "txt": as_text,
    "json": as_json,
    "ctm": as_ctm,
    "textgrid": as_textgrid,
    "srt": as_srt,
    "vtt": as_vtt,
}


def as_joined(results: Sequence[Result], kind: str) -> str:
    """Return several recordings in one text: JSON has a list, and plain text a named line each."""
    if kind == "json":
        return _dumped([*map(_record, results)])
    if kind == "txt":
        return "".join(re.sub(r"\s", " ", each.name) + "\t" + as_text(each) for each in results)
    return "".join(map(FORMATS[kind], results))
