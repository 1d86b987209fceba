"""The pruned search: one step at a time, it keeps the best candidates and a trace of their words.

A candidate is the best way found so far into one state of the graph, with one state of each of the
automata that read the graph's outputs: the spelling, the language model and the hotwords. Ways that
meet have the same future, so only the better goes on, and the trace keeps the other as a rival.

| Part | What it holds |
|---|---|
| `records.py` | What a search keeps between its kernels |
| `launch.py` | `Search`, which owns the memory and calls the kernels |
| `step.py` | The kernels that take steps, and that finish |
| `text.py` | Reading an output's characters, for words and for hotwords |
| `gains.py` | Bounds that spare the reading of most outputs |
| `phrases.py` | The automaton of hotwords |
| `readings.py` | Reading tokens for a search that is not this one |
| `classes.py` | The likeliest classes in its logits |
| `words.py` | Spelling a word, and scoring it |
| `candidates.py` | The table in which ways meet, and pruning it |
| `order.py` | Searching, sorting and selecting |
| `trace.py` | Reading the trace, and dropping what no candidate needs |
| `rivals.py` | How close each output came to losing |
"""

from lattice.kernels.cpu.search.classes import best_classes
from lattice.kernels.cpu.search.launch import Search, in_parallel
from lattice.kernels.cpu.search.phrases import build_phrases
from lattice.kernels.cpu.search.readings import extend
from lattice.kernels.cpu.search.words import total_weight

start, phrases = Search, build_phrases
