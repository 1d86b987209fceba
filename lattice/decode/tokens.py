"""What a CTC model's tokens spell."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from lattice._checks import whole
from lattice.errors import InputError

_SPECIAL = re.compile(r"<.+>|\[.+\]|")
"""Tokens such as `<pad>` and `[UNK]`, which spell nothing."""
_BLANKS = "<blank>", "<blk>", "<pad>", "[PAD]", "<b>", ""
_BEGINS, _CONTINUES = "\u2581", "##"
_BYTE, _HELD_BYTES = re.compile("<0x([0-9A-F]{2})>"), re.compile("[\udc80-\udcff]+")
"""SentencePiece spells rare characters in bytes. Those past ASCII are held as lone surrogates."""
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese, which are written without spaces."""


def read_tokens(tokens: object, blank: object) -> tuple[list[str], int]:
    """Return the token of each column, and the blank's column."""
    if isinstance(tokens, str) and re.search(r"\.(txt|json|model|vocab)$", tokens):
        raise InputError(f"tokens is the path {tokens!r}, but must be a list of the file's tokens")
    if not isinstance(tokens, Iterable) or isinstance(tokens, (set, frozenset)):
        raise InputError(f"tokens must be a list or a dict, but is {type(tokens).__name__}")
    if isinstance(tokens, Mapping):
        by_column = {column: token for token, column in tokens.items()}
        for column in set(range(len(tokens))) - by_column.keys():
            raise InputError(f"tokens must map tokens to columns, but none has column {column}")
        tokens = [by_column[column] for column in range(len(tokens))]
    listed = list(tokens)
    for at, token in enumerate(listed):
        if not isinstance(token, str):
            raise InputError(f"tokens[{at}] is {token!r}, but must be a string")
    if not listed:
        raise InputError("tokens is empty")
    column = whole(blank, "blank", least=-len(listed), most=len(listed))
    listed += [""] * (column == len(listed))
    column %= len(listed)
    return listed, column


def doubt_blank(tokens: list[str], blank: int) -> Iterator[str]:
    if not is_special(tokens[blank]) and (likely := [b for b in _BLANKS if b in tokens]):
        yield (
            f"blank is {blank}, which is the token {tokens[blank]!r}: if {likely[0]!r} is the "
            f"blank, pass blank={tokens.index(likely[0])}, and otherwise rename the blank '<blank>'"
        )


def is_special(token: str) -> bool:
    return _SPECIAL.fullmatch(token) is not None


def as_text(letters: str) -> str:
    """Return what some pieces spell, with their bytes decoded."""
    return _HELD_BYTES.sub(
        lambda held: held[0].encode(errors="surrogateescape").decode(errors="replace"), letters
    )


def is_unspaced_script(text: str) -> bool:
    return re.match(f"[{UNSPACED}]", text) is not None


def letters_of(text: str) -> str:
    """Return `text` with its accents apart, so that it matches however the tokens cut it."""
    return unicodedata.normalize("NFD", text)


@dataclass(frozen=True)
class Pieces:
    """For each of C columns, its text and whether it ends the word before."""

    texts: list[str]
    ends_word: list[bool]

    @classmethod
    def of(cls, tokens: list[str], blank: int, word_delimiter: str | None) -> "Pieces":
        has_begins = any(token.startswith(_BEGINS) for token in tokens)
        has_continues = any(token.startswith(_CONTINUES) and token.strip("#") for token in tokens)

        def piece(at: int, token: str) -> tuple[str, bool]:
            if byte := _BYTE.fullmatch(token):
                token = bytes.fromhex(byte[1]).decode(errors="surrogateescape")
            if at != blank and (token == (word_delimiter or "|") or token.isspace()):
                return "", True
            if at == blank or is_special(token):
                return "", False
            if has_continues and not has_begins:
                continues = token.startswith(_CONTINUES) and token != _CONTINUES
                return token.removeprefix(_CONTINUES) if continues else token, not continues
            return token.lstrip(_BEGINS + " ").replace(_BEGINS, " "), token[0] in (_BEGINS, " ")

        texts, ends_word = zip(*map(piece, range(len(tokens)), tokens), strict=True)
        return cls(list(texts), list(ends_word))

    @functools.cached_property
    def alphabet(self) -> frozenset[str]:
        return frozenset(letters_of("".join(self.texts)))

    @functools.cached_property
    def _first_and_later(self) -> tuple[set[str], set[str]]:
        """The pieces that can begin a word, and those that can continue one."""
        pieces = list(zip(map(letters_of, self.texts), self.ends_word, strict=True))
        later = {text for text, ends in pieces if not ends}
        first = {text for text, ends in pieces if ends}
        anywhere = later if "" in first or not first else set(filter(is_unspaced_script, later))
        return first | anywhere, later

    def can_spell(self, letters: str) -> bool:
        first, later = self._first_and_later
        if letters[:1] in first and later.issuperset(letters[1:]):
            return True
        ends = {end for end in range(1, len(letters) + 1) if letters[:end] in first}
        for end in range(2, len(letters) + 1):
            if any(letters[begin:end] in later for begin in ends if begin < end):
                ends.add(end)
        return len(letters) in ends


def doubt_words(words: list[str], tokens: list[str], word_delimiter: str | None) -> Iterator[str]:
    """`words` are a language model's. Those of a model of letters or pieces are mostly tokens."""
    shared = set(tokens).intersection(words)
    is_marked = any(w == word_delimiter or w.startswith((_BEGINS, _CONTINUES)) for w in shared)
    is_alphabet = sum(word.isascii() and len(word) == 1 for word in shared) >= 20
    if len(shared) > 0.9 * len(words) and (is_marked or (is_alphabet and len(shared) < 100)):
        yield f"lm is a model of tokens, such as {max(shared)!r}, but must be one of words"
