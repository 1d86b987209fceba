"""What a Hugging Face tokenizer's tokens spell, found by having it decode each of them."""

import functools
from collections.abc import Callable
from typing import Any


def is_tokenizer(tokens: object) -> bool:
    return hasattr(tokens, "get_vocab") and hasattr(tokens, "decode")


def names_of(tokenizer: Any) -> list[str]:
    names = {column: name for name, column in tokenizer.get_vocab().items()}
    return [names.get(column, f"<{column}>") for column in range(max(names) + 1)]


def spelling_of(tokenizer: Any) -> dict[str, Any]:
    """Return each token's text amid others, and how the tokenizer tidies a whole text.

    The text of a token that is part of a character has U+FFFD in it.
    """
    decode: Callable[[list[int]], str]
    options: dict[str, bool] = {"skip_special_tokens": True}
    if hasattr(tokenizer, "word_delimiter_token"):  # These would merge a token with its repeat.
        options |= {"group_tokens": False, "clean_up_tokenization_spaces": False}
    decode = functools.partial(getattr(tokenizer, "backend_tokenizer", tokenizer).decode, **options)
    columns = sorted(tokenizer.get_vocab().values())
    # Each token is put between two of one letter, and if possible one that brings no space along.
    letters = [at for at in columns[:5000] if decode([at])[-1:].isalnum()] or columns
    side = next((at for at in letters if " " not in decode([at, at])), letters[0])
    begin = len(decode([side]))
    end = begin - len(decode([side, side]))
    texts = [""] * (columns[-1] + 1)
    for at in columns:
        texts[at] = decode([side, at, side])[begin : end or None]

    def dropped(strip: Callable[[str], str]) -> int:
        """Return how many spaces it drops at one end: 0, 1, or 2 for all."""
        spaced = [at for at in columns if texts[at].strip() and strip(texts[at]) != texts[at]]
        pad = [texts.index(" ")] * 2 if " " in texts else []
        labels = [*pad, (spaced or [side])[0], *pad]
        spelled, text = "".join(texts[at] for at in labels), decode(labels)
        return min(len(spelled) - len(strip(spelled)) - len(text) + len(strip(text)), 2)

    # Whatever its option says, a tokenizer may decline to close up punctuation.
    cleans_up = bool(getattr(tokenizer, "clean_up_tokenization_spaces", False))
    for stop in [" ."], [" ", "."]:
        if cleans_up and set(stop) <= set(texts):
            cleans_up = " ." not in tokenizer.decode([side, *map(texts.index, stop)])
    return {
        "texts": texts,
        "drops": [dropped(str.lstrip), dropped(str.rstrip)],
        "cleans_up": cleans_up,
    }
