"""Reading the lexicons of Kaldi, CMUdict and the Montreal Forced Aligner (MFA)."""

import itertools
import re

from lattice.errors import InputError, warn
from lattice.graphs.core.building import untraced
from lattice.graphs.graph import Symbols
from lattice.graphs.io.textfiles import (
    LINE_END,
    FilePath,
    as_text,
    naming,
    numbered_fields,
    read_bytes,
    read_encoding,
)
from lattice.graphs.language.lexicon import Choices, Lexicon
from lattice.graphs.language.lexicon_numbers import NUMBER, NumberColumns
from lattice.graphs.language.text import Lines, canonical

_VARIANT = re.compile(r"(.+)\([0-9]+\)")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_DISAMBIGUATION = re.compile(r"#[0-9]+")
_PHONE_LENGTH = 3
"""A field this short may be a phone, even if no other line has one so long."""


@untraced
def read_lexicon(
    path: FilePath,
    *,
    silence: str | None = None,
    silence_probability: float = 0.5,
    unknown: str | None = None,
    phones: Symbols = None,
    probabilities: bool | None = None,
    encoding: str | None = None,
) -> Lexicon:
    """Read lines of `word phone...` or `word probability phone...`, also mixed in one file.

    A word may have several lines, and `word(2)` is `word`. Comments and disambiguation symbols are
    skipped. `probabilities` says whether a number after the word is a probability or a phone; by
    default it is a probability if any has a decimal point, or if all are 1 and no phone is a
    number. `encoding` is as in `read_text`. The other options are `Lexicon`'s.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "lexicon.txt")
    ...     _ = path.write_text("read R EH D\\nread(2) R IY D # as in reed\\n")
    ...     read_lexicon(path)
    Lexicon(1 words, 2 pronunciations, 4 phones)
    """
    encoding = read_encoding(encoding)
    with naming(path):
        text = as_text(read_bytes(path), encoding)
        lines = _with_phrases(_entries(_parted(numbered_fields(text))), text)
        _refuse_csv(lines)
        columns = NumberColumns(lines, probabilities)
        words: dict[str, Choices] = {}
        spellings: dict[str, str] = {}
        skipped = 0

        def first_spelling(symbol: str) -> str:
            return symbol if symbol.isascii() else spellings.setdefault(canonical(symbol), symbol)

        for line, (word, *rest) in lines:
            odds, numbers = columns.read(rest, line)
            spoken = tuple(map(first_spelling, rest[numbers:]))
            if not spoken:
                raise InputError(f"line {line}: the word {word!r} has no phones")
            skipped += numbers > 1
            variant = _VARIANT.fullmatch(word)
            choices = words.setdefault(first_spelling(variant[1] if variant else word), {})
            choices[spoken] = max(odds, choices.get(spoken, 0.0))
        lexicon = Lexicon(
            words,
            silence=silence,
            silence_probability=silence_probability,
            unknown=unknown,
            phones=phones,
        )
    if skipped:
        warn(
            f"{path}: {skipped} lines give their word's own silence probabilities, which are not "
            "used: silence_probability holds for all words"
        )
    if probabilities is not False:
        _doubt(path, lexicon, r"\d+[.\uff0e]\d+", "a probability must directly follow its word")
    _doubt(path, lexicon, "#[^#].*|##+", "a comment begins with one # and a space")
    return lexicon


def _doubt(path: FilePath, lexicon: Lexicon, pattern: str, advice: str) -> None:
    """Refuse the first phone that matches `pattern`, as it may be meant as something else."""
    is_vouched_for = lexicon._table is not None
    phone = next(filter(re.compile(pattern).fullmatch, lexicon.phones), None)
    if phone and not is_vouched_for:
        raise InputError(f"{path}: if {phone!r} is a phone, pass phones=. Otherwise, {advice}")


def _parted(lines: Lines) -> Lines:
    """Part fields at no-break and other wide spaces too, except inside a word."""
    if all(field.isprintable() for _, fields in lines for field in fields):
        return lines

    def pieces(field: str) -> list[str]:
        """A wide space that stands alone is a phone, but a page break is not."""
        return field.split() or ([] if field.isascii() else [field])

    rests = [[x for field in fields[1:] for x in pieces(field)] for _, fields in lines]
    phones, parted = {x for rest in rests for x in rest}, []
    for (line, (word, *_)), rest in zip(lines, rests, strict=True):
        parts = word.split() or [word]
        is_word = rest and not all(x in phones or NUMBER.fullmatch(x) for x in parts[1:])
        if rest or word.strip():
            parted.append((line, ([word] if is_word else parts) + rest))
    return parted


def _entries(lines: Lines) -> Lines:
    """Leave out comments and disambiguation symbols."""
    entries = []
    for line, (word, *rest) in lines:
        if not word.startswith(";;;"):
            kept = itertools.takewhile("#".__ne__, rest)
            entries.append((line, [word, *itertools.filterfalse(_DISAMBIGUATION.fullmatch, kept)]))
            if control := _CONTROL.search("".join(entries[-1][1])):
                raise InputError(f"line {line} holds {control[0]!r}: this is not a text file")
    # "#" and "#HASH-MARK" can be words. Then what follows them is phones, as in other lines.
    phones = {field for _, fields in entries if fields[0][0] != "#" for field in fields[1:]}
    longest = max([_PHONE_LENGTH, *(len(phone) for phone in phones if not NUMBER.fullmatch(phone))])

    def is_comment(word: str, *rest: str) -> bool:
        if word[0] != "#":
            return False
        spoken = [field for field in rest if not NUMBER.fullmatch(field) or field in phones]
        if 2 * sum(field in phones for field in spoken) > len(spoken):
            return False
        if not word.strip("#") or not spoken:
            return True
        # "#tag" and "##ing" may have phones that no other word has. Prose has longer fields.
        return any(len(field) > longest and not field.startswith("##") for field in spoken)

    return [(line, fields) for line, fields in entries if not is_comment(*fields)]


def _with_phrases(lines: Lines, text: str) -> Lines:
    """Keep "new york" as one word, in a file where a tab parts each word from its phones."""
    rows = LINE_END.split(text)
    heads = {}  # How many fields stand before each line's tab.
    for line, fields in lines:
        head, *columns = filter(None, rows[line - 1].strip(" \t").split("\t"))
        heads[line] = len(re.findall("[^ ]+", head))
        is_parted = columns and heads[line] < len(fields)  # by a tab, and not from a comment
        if not is_parted or not all(map(NUMBER.fullmatch, columns[:-1])):
            return lines
    if 2 * sum(size > 1 for size in heads.values()) > len(lines):
        return lines
    phones = {field for line, fields in lines for field in fields[heads[line] :]}

    def joined(fields: list[str], size: int) -> list[str]:
        if any(field in phones or NUMBER.fullmatch(field) for field in fields[1:size]):
            return fields
        return [" ".join(fields[:size]), *fields[size:]]

    return [(line, joined(fields, heads[line])) for line, fields in lines]


def _refuse_csv(lines: Lines) -> None:
    if len(lines) < 2:
        return
    if all(fields[0][0] == fields[-1][-1] == '"' for _, fields in lines):
        raise InputError("every line is in quotes, as in a CSV file: save it without them")
    for mark in ",;":
        if all(mark in fields[0][1:] for _, fields in lines):
            raise InputError(
                f"every word has {mark!r} after it, as in a CSV file: save it with tabs or spaces"
            )
