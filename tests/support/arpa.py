"""Random ARPA models, and scoring them without lattice."""

import functools
import itertools
import math


def back_off_score(text, words):
    """The ARPA format's definition, straight from the text."""
    return _scorer(text)(tuple(words))


@functools.lru_cache(4)
def _scorer(text):
    table, order = {}, 0
    for row in text.splitlines():
        if row.endswith("-grams:"):
            order += 1
        elif order and len(fields := row.split()) > 1:
            table[tuple(fields[1 : order + 1])] = float(fields[0]), float([*fields, 0][order + 1])

    def score(ngram):
        if ngram in table:
            return table[ngram][0]
        return table.get(ngram[:-1], (0, 0))[1] + score(ngram[1:])

    def total(words):
        padded = ("<s>", *(word if (word,) in table else "<unk>" for word in words), "</s>")
        return math.log(10) * sum(score(padded[:end][-order:]) for end in range(2, len(padded) + 1))

    return total


def short_sentences(words, most):
    return [x for length in range(most + 1) for x in itertools.product(words, repeat=length)]


def random_arpa(rng, order, words="ab"):
    """A model pruned at random, so that histories and suffixes are missing."""
    head, body = "\\data\\\n", ""
    for n in range(1, order + 1):
        every = itertools.product(["<s>", *words, "</s>"], repeat=n)
        kept = [ngram for ngram in every if n == 1 or rng.random() < 0.3]
        head += f"ngram {n}={len(kept)}\n"
        body += f"\n\\{n}-grams:\n"
        for ngram in kept:
            back_off = f"\t{rng.normal():.3f}" * (rng.random() < 0.8)
            body += f"{-rng.random():.3f}\t{' '.join(ngram)}{back_off}\n"
    return f"{head}{body}\n\\end\\\n"
