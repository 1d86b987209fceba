"""What a model's tokens spell."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from lattice._checks import whole
from lattice.decode import token_tables, tokenizer
from lattice.decode.keys import BYTES, CUT, as_text, has_one_case, has_unspaced, key
from lattice.errors import InputError
from lattice.graphs.language.text import canonical

_SPECIAL = re.compile(r"<.*\w.*>|\[.*\w.*\]|")
"""Tokens such as `<pad>` and `[UNK]`, which spell nothing."""
_BLANK = re.compile(r"[<\[](ctc.?)?(blank|blk)[>\]]", re.IGNORECASE)
_PAD = re.compile(r"[<\[]pad[>\]]|<b>|<eps(ilon)?>|", re.IGNORECASE)
"""Names that the blank has where no token has one of the first kind."""
_NO_BLANK = re.compile("[A-Za-z0-9 !'|]|\u2581.*")
"""A table that begins with one of these begins with its text."""
_BYTE = re.compile("<0x([0-9A-F]{2})>")
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {byte: byte for byte in _PRINTED} | dict(
    enumerate(sorted({*range(256)} - {*_PRINTED}), start=256)
)
"""GPT-2 names a byte by its Latin-1 character, or by a later one if that does not print."""
_CONVENTIONS = {
    "\u2581": re.compile("\u2581"),
    "\u0120": re.compile("^\u0120[!-~\xa1-\u0143]"),
    "##": re.compile("^##[^#]"),
    "@@": re.compile("[^@]@@$"),
    "</w>": re.compile("</w>$"),
}
"""The ways in which pieces mark words, each with the pattern of a token that shows it."""
_SPACES = re.compile("  +")
_CLEAR_MAJORITY = 10
_UNTIDY = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)| (') ")
"""What transformers' `clean_up_tokenization_spaces` closes up."""


class Tokens:
    """A model's C tokens. The arguments are `ctc_decoder`'s, or else as a decoder stored them.

    Attributes:
        names: [C] as the model's table has them.
        texts: [C] what each adds to a text, with its spaces. Bytes are held as in `keys.BYTES`.
        spelling: what a tokenizer said of its tokens, or None for a table.
        doubts: why the arguments cannot be meant so.
    """

    def __init__(
        self, given: Any, blank: int | None, delimiter: str | None, spelling: dict[str, Any] | None
    ) -> None:
        if not isinstance(delimiter, str | None):
            raise InputError(f"word_delimiter is {delimiter!r}, but must be a token or None")
        given = token_tables.opened(given)
        if tokenizer.is_tokenizer(given):
            self.names, spelling = tokenizer.names_of(given), tokenizer.spelling_of(given)
            spelling["texts"] = list(map(_with_bytes, spelling["texts"], self.names))
        else:
            self.names = token_tables.listed(given)
        size = len(self.names)
        column = _find_blank(self.names, given) if blank is None else blank
        column = whole(column, "blank", least=-size, most=size)
        self.names += [""] * (column == size)
        self.blank, self.spelling = column % len(self.names), spelling
        self.doubts = [] if spelling else list(_doubt_blank(self.names, self.blank))
        texts = spelling["texts"] if spelling else self._spell(delimiter)
        self.texts: list[str] = [*texts[: self.blank], "", *texts[self.blank + 1 :]]
        self._least = max(at for at, text in enumerate(self.texts) if text or at == self.blank) + 1

    def _spell(self, delimiter: str | None) -> list[str]:
        names = [name * (at != self.blank) for at, name in enumerate(self.names)]
        first = names.index("#0") if "#0" in names else len(names)
        if all(re.fullmatch("(#[0-9]+)?", name) for name in names[first:]):
            names[first:] = [""] * (len(names) - first)  # icefall's disambiguation symbols
        shown = {mark: list(filter(sign.search, names)) for mark, sign in _CONVENTIONS.items()}
        mark, rival = sorted(shown, key=lambda each: -len(shown[each]))[:2]
        if len(shown[mark]) < _CLEAR_MAJORITY * len(shown[rival]):
            self.doubts.append(
                f"the tokens mark words in two ways, as {shown[mark][0]!r} and {shown[rival][0]!r} "
                "do: pass the model's tokenizer"
            )
        if not shown[mark]:
            mark = "\u0120" if {*map(chr, _BYTE_LEVEL)} <= {*names} else ""
        texts = [_spelled(name, mark) for name in names]
        if mark in ("##", "@@"):  # These would put a space beside every Chinese character.
            texts = [text.strip() if has_unspaced(text) else text for text in texts]
        # Where words are marked otherwise, a bar is a character like any other.
        if delimiter in ("|", None) and any(" " in text for text in texts):
            return texts
        gap = delimiter or "|"
        return [" " if name == gap else text for name, text in zip(names, texts, strict=True)]

    def require_width(self, width: int, name: str) -> None:
        """Refuse scores of another width. The last tokens need no column if they spell nothing."""
        if not self._least <= width <= len(self.names):
            hint = f": if the last is the blank, pass blank={width - 1}"
            raise InputError(
                f"{name} has {width} columns, but there are {len(self.names)} tokens"
                + hint * (width == len(self.names) + 1)
            )

    def readable(self, pieces: str) -> str:
        """Return some tokens' joined `texts` as a part of a text."""
        text = as_text(pieces) if self.has_bytes else pieces
        return _SPACES.sub(" ", text) if self.spelling is None and "  " in text else text

    def joined(self, parts: list[str]) -> str:
        """Return the whole text that the tokenizer makes of `readable` parts."""
        if self.spelling is None:
            for at in range(1, len(parts)):
                if parts[at - 1].endswith(" ") and parts[at].startswith(" "):
                    parts[at - 1] = parts[at - 1][:-1]
            return "".join(parts).strip()
        text = "".join(parts)
        left, right = self.spelling["drops"]
        text = text.lstrip() if left > 1 else text.removeprefix(" " * left)
        text = text.rstrip() if right > 1 else text.removesuffix(" " * right)
        return _UNTIDY.sub(r"\1", text) if self.spelling["cleans_up"] else text

    @functools.cached_property
    def has_bytes(self) -> bool:
        return BYTES.search("".join(self.texts)) is not None

    @functools.cached_property
    def has_one_case(self) -> bool:
        return has_one_case(set("".join(self.texts)))

    @functools.cached_property
    def marks_words(self) -> bool:
        return any(" " in text for text in self.texts)

    @functools.cached_property
    def is_unspaced_script(self) -> bool:
        letters = [text for text in self.texts if text[:1].isalpha()]
        return 3 * sum(map(has_unspaced, letters)) > len(letters)

    @functools.cached_property
    def are_phones(self) -> bool:
        """Whether the tokens are sounds or whole words, which are written with spaces between."""
        if self.marks_words or self.is_unspaced_script or self.spelling:
            return False
        return any(len(canonical(text)) > 1 or "\u0250" <= text < "\u0300" for text in self.texts)


class Speller:
    """Tells which keys some `texts` can spell."""

    def __init__(self, texts: list[str], folds: bool) -> None:
        keys = {key(text, folds) for text in texts}
        self._folds, self.letters = folds, frozenset("".join(keys))
        self._has_bytes = BYTES.search("".join(self.letters)) is not None
        self._later = {each.rstrip() for each in keys if each.strip() and not each[0].isspace()}
        self._first = {each.strip() for each in keys if each[:1].isspace()}
        is_free = not self._first or any(each[-1:].isspace() for each in keys)
        self._first |= self._later if is_free else set(filter(has_unspaced, self._later))
        self._single = self.letters & self._first & self._later  # Any word of these can be spelled.
        latin = "".join(sorted(each for each in self._single if each.isalnum() and each < "\u0250"))
        mark = "'" * ("'" in self._single)
        # CUT, which no text has, keeps a set from being empty.
        word = f"[{mark}{CUT}]?[{latin}{CUT}][{latin}{mark}{CUT}]*"
        self.are_plain = re.compile(f"{word}(?:[ \n]{word})*").fullmatch
        """Tells whether some lines are words of Latin letters that can be spelled, and no more."""

    def has_letters(self, word: str) -> bool:
        if (has_all := self.letters.issuperset(word)) or not self._has_bytes:
            return has_all
        return all(
            self.letters.issuperset(key(each, self._folds))
            or self.letters.issuperset(
                each.encode(errors="replace").decode("ascii", "surrogateescape")
            )
            for each in unicodedata.normalize("NFC", word)
        )

    def can_spell(self, word: str) -> bool:
        if self._has_bytes or self._single.issuperset(word):
            return self.has_letters(word)
        ends = {end for end in range(1, len(word) + 1) if word[:end] in self._first}
        for end in range(2, len(word) + 1):
            if any(word[begin:end] in self._later for begin in ends if begin < end):
                ends.add(end)
        return len(word) in ends


def is_special(name: str) -> bool:
    return _SPECIAL.fullmatch(name) is not None


def _find_blank(names: list[str], given: Any) -> int:
    found = [at for at, name in enumerate(names) if _BLANK.fullmatch(name)]
    if not found and getattr(given, "pad_token_id", None) is not None:
        return int(given.pad_token_id)
    if not found and names[:2] != ["<s>", "<pad>"]:  # That is fairseq's order: its blank is <s>.
        found = [at for at, name in enumerate(names) if _PAD.fullmatch(name)]
    if len(found) > 1 and found[0]:
        raise InputError(
            f"the blank may be {names[found[0]]!r} or {names[found[1]]!r}: pass blank="
        )
    if not found and (tokenizer.is_tokenizer(given) or _NO_BLANK.fullmatch(names[0])):
        raise InputError(
            "no token is a blank or padding: pass the blank's column as blank=, which is "
            f"{len(names)} if it follows the tokens, or list it as '<blank>'"
        )
    return found[0] if found else 0


def _doubt_blank(names: list[str], blank: int) -> Iterator[str]:
    likely = [name for name in names if _BLANK.fullmatch(name) or _PAD.fullmatch(name)]
    if likely and not is_special(names[blank]):
        yield (
            f"blank is {blank}, which is the token {names[blank]!r}: if {likely[0]!r} is the "
            f"blank, pass blank={names.index(likely[0])}, and otherwise rename the blank '<blank>'"
        )


def _spelled(name: str, mark: str) -> str:
    """Return the text of a table's token, where `mark` is the table's convention or ""."""
    if _BYTE.fullmatch(name):
        return _with_bytes("\ufffd", name)
    if name.lower() == "<space>" or name == " ":
        return " "
    if is_special(name) and not name.endswith("</w>"):
        return ""
    if mark == "\u0120":
        return _with_bytes("\ufffd", name)
    if mark == "##":
        return name[2:] if name.startswith("##") and name != "##" else f" {name}"
    if mark == "@@":
        return name[:-2] if name.endswith("@@") and name != "@@" else f"{name} "
    return name.replace(mark, " ") if mark else name


def _with_bytes(text: str, name: str) -> str:
    """Return a token's `text`. If that has U+FFFD, read its bytes from its `name` instead."""
    if not text and len(name) == 1 and "\x80" <= name <= "\xff":  # ByT5 drops a lone byte.
        return name.encode("latin-1").decode(errors="surrogateescape")
    if "\ufffd" not in text:
        return text
    if byte := _BYTE.fullmatch(name):
        return bytes.fromhex(byte[1]).decode(errors="surrogateescape")
    if not _BYTE_LEVEL.keys() >= {*map(ord, name)}:
        return name.replace("\u2581", " ")
    return name.translate(_BYTE_LEVEL).encode("latin-1").decode(errors="surrogateescape")
