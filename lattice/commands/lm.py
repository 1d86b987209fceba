"""Estimate an n-gram language model from text, and write it as an ARPA file.

Each line is a sentence, and its words count as they are written. The smoothing is modified
Kneser-Ney.
"""

import argparse
from pathlib import Path

from lattice.commands import require_writable
from lattice.decode import LanguageModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", type=Path, help="a text file, perhaps gzipped")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .arpa or .arpa.gz file")
    add("--order", type=int, default=4, help="the most words in an n-gram (default: %(default)s)")
    add("--encoding", help="of the text, such as gbk (default: Unicode)")


def run(options: argparse.Namespace) -> int:
    require_writable(options.output, [options.text])
    model = LanguageModel.estimate(options.text, options.order, encoding=options.encoding)
    model.write(options.output)
    return 0
