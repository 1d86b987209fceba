"""Reading Kaldi's and CMUdict's lexicons."""

import itertools
import re
import warnings

from lattice.errors import InputError
from lattice.graphs.io.textfiles import LINE_END, FilePath, naming, numbered_fields, read_bytes
from lattice.graphs.language.lexicon import Choices, Lexicon
from lattice.graphs.language.text import Lines, canonical, read_text

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_VARIANT = re.compile(r"(.+)\([0-9]+\)")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_WITH_SILENCE = 4
"""The numbers in a line of lexiconp_silprob.txt."""


def read_lexicon(
    path: FilePath,
    *,
    silence: str | None = None,
    silence_probability: float = 0.5,
    probabilities: bool | None = None,
) -> Lexicon:
    """Read lines of `word phone...` or `word probability phone...`, in UTF-8 or Latin-1.

    A word may have several lines, and `word(2)` is `word`. Comments and disambiguation symbols are
    skipped. `probabilities` says whether a number after the word is a probability or a phone; by
    default it is a probability if any has a decimal point, or if every line has a 1 there. The
    other options are `Lexicon`'s.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "lexicon.txt")
    ...     _ = path.write_text("read R EH D\\nread(2) R IY D # as in reed\\n")
    ...     read_lexicon(path)
    Lexicon(1 words, 2 pronunciations, 4 phones)
    """
    with naming(path):
        text = read_text(read_bytes(path))
        lines = _with_phrases(_entries(_parted(numbered_fields(text))), text)
        _refuse_csv(lines)
        if probabilities is None:
            seconds = {fields[1] for _, fields in lines if len(fields) > 1}
            has_point = any(_NUMBER.fullmatch(field) and not field.isdigit() for field in seconds)
            probabilities = has_point or seconds == {"1"}
        words: dict[str, Choices] = {}
        spellings: dict[str, str] = {}
        skipped = 0

        def first_spelling(symbol: str) -> str:
            return symbol if symbol.isascii() else spellings.setdefault(canonical(symbol), symbol)

        for line, (word, *rest) in lines:
            numbers = _count_numbers(rest) if probabilities else 0
            odds = _probability(rest[0], line) if numbers else 1.0
            phones = tuple(map(first_spelling, rest[numbers:]))
            if not phones:
                raise InputError(f"line {line}: the word {word!r} has no phones")
            skipped += numbers == _WITH_SILENCE
            variant = _VARIANT.fullmatch(word)
            choices = words.setdefault(first_spelling(variant[1] if variant else word), {})
            choices[phones] = max(odds, choices.get(phones, 0.0))
        lexicon = Lexicon(words, silence=silence, silence_probability=silence_probability)
    if skipped:
        warnings.warn(
            f"{path}: {skipped} lines give their word's own silence probabilities, which are not "
            "used: silence_probability holds for all words",
            stacklevel=2,
        )
    return lexicon


def _parted(lines: Lines) -> Lines:
    """Part fields at no-break and other wide spaces too, except inside a word."""
    if all(field.isascii() for _, fields in lines for field in fields):
        return lines
    rests = [[x for field in fields[1:] for x in field.split() or [field]] for _, fields in lines]
    phones, parted = {x for rest in rests for x in rest}, []
    for (line, (word, *_)), rest in zip(lines, rests, strict=True):
        parts = word.split() or [word]
        is_word = rest and not all(x in phones or _NUMBER.fullmatch(x) for x in parts[1:])
        if rest or word.strip():
            parted.append((line, ([word] if is_word else parts) + rest))
    return parted


def _entries(lines: Lines) -> Lines:
    """Leave out comments and disambiguation symbols."""
    entries = []
    for line, (word, *rest) in lines:
        if not word.startswith(";;;"):
            entries.append((line, [word, *itertools.takewhile(lambda x: x[0] != "#", rest)]))
            if control := _CONTROL.search("".join(entries[-1][1])):
                raise InputError(f"line {line} holds {control[0]!r}: this is not a text file")
    # "#" and "#HASH-MARK" can be words. Then what follows them is phones, as in other lines.
    phones = {field for _, fields in entries if fields[0][0] != "#" for field in fields[1:]}

    def is_comment(word: str, *rest: str) -> bool:
        spoken = [field for field in rest if not _NUMBER.fullmatch(field) or field in phones]
        return word[0] == "#" and 2 * sum(field in phones for field in spoken) <= len(spoken)

    return [(line, fields) for line, fields in entries if not is_comment(*fields)]


def _with_phrases(lines: Lines, text: str) -> Lines:
    """Keep "new york" as one word, in a file where a tab parts each word from its phones."""
    rows = LINE_END.split(text)
    heads = {}  # How many fields stand before each line's tab.
    for line, fields in lines:
        head, *columns = filter(None, rows[line - 1].strip(" \t").split("\t"))
        heads[line] = len(re.findall("[^ ]+", head))
        is_parted = columns and heads[line] < len(fields)  # by a tab, and not from a comment
        if not is_parted or not all(map(_NUMBER.fullmatch, columns[:-1])):
            return lines
    if 2 * sum(size > 1 for size in heads.values()) > len(lines):
        return lines
    phones = {field for line, fields in lines for field in fields[heads[line] :]}

    def joined(fields: list[str], size: int) -> list[str]:
        if any(field in phones or _NUMBER.fullmatch(field) for field in fields[1:size]):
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


def _count_numbers(fields: list[str]) -> int:
    """Return how many of the `fields` after a word stand before its phones."""
    numbers = list(itertools.takewhile(_NUMBER.fullmatch, fields[:_WITH_SILENCE]))
    if len(numbers) == _WITH_SILENCE and not all(field.isdigit() for field in numbers[1:]):
        return _WITH_SILENCE
    return min(len(numbers), 1)


def _probability(field: str, line: int) -> float:
    odds = float(field.replace(",", "."))
    if not 0 <= odds <= 1:
        raise InputError(
            f"line {line}: the probability is {field}, but must be 0 to 1 "
            "(if it is a phone, pass probabilities=False)"
        )
    return odds
