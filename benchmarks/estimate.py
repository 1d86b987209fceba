"""Time and memory of estimating and writing a 4-gram of ten million words.

    python -m benchmarks.estimate

The words are drawn one by one by Zipf's law, which makes more different n-grams than real text has.
It fails if a figure is worse than its floor.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import header, row
from lattice.decode import LanguageModel

WORDS, VOCABULARY, SENTENCE = 10**7, 200_000, 20
MOST_SECONDS, MOST_GB = 60, 2


def main() -> None:
    rng, odds = np.random.default_rng(0), 1 / np.arange(1, VOCABULARY + 1)
    names = np.array([f"w{at}" for at in range(VOCABULARY)], object)
    with tempfile.TemporaryDirectory() as folder:
        with (text := Path(folder, "text")).open("w") as file:
            for _ in range(10):
                rows = rng.choice(names, (WORDS // 10 // SENTENCE, SENTENCE), p=odds / odds.sum())
                file.writelines(" ".join(each) + "\n" for each in rows)
        begin = time.process_time()
        model = LanguageModel.estimate(text)
        middle = time.process_time()
        model.write(Path(folder, "lm.arpa"))
        end = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes.
    print(header("Model", "Estimating", "Writing", "The process's peak"))
    print(row(model, f"{middle - begin:.0f} s", f"{end - middle:.0f} s", f"{peak:.2f} GB"))
    sys.exit("Worse than the floor" if end - begin > MOST_SECONDS or peak > MOST_GB else 0)


if __name__ == "__main__":
    main()
