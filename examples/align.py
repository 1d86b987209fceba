"""Word times in a few library calls: python examples/align.py AUDIO --text "the words in it"

The audio is one channel at the model's rate, and short enough to hear at once. `lattice align`
takes any recording and any text, and writes subtitles too. This needs soundfile and transformers.
"""

import argparse
import itertools

import soundfile
import torch
from transformers import AutoModelForCTC, AutoProcessor

from lattice.align import forced_align, merge_tokens


def main(audio: str, text: str, name: str) -> None:
    model, processor = AutoModelForCTC.from_pretrained(name), AutoProcessor.from_pretrained(name)
    samples, rate = soundfile.read(audio, dtype="float32")
    with torch.no_grad():
        logits = model(**processor(samples, sampling_rate=rate, return_tensors="pt")).logits

    tokenizer, blank, words = processor.tokenizer, model.config.pad_token_id, text.upper().split()
    targets = tokenizer.encode(" ".join(words), add_special_tokens=False)
    path, log_probs = forced_align(logits.log_softmax(2), [targets], blank=blank)
    letters = merge_tokens(path[0], log_probs[0].exp(), blank=blank)

    seconds = model.config.inputs_to_logits_ratio / rate
    runs = itertools.groupby(letters, lambda span: span.token == tokenizer.word_delimiter_token_id)
    for word, spans in zip(words, [[*run] for is_gap, run in runs if not is_gap], strict=True):
        print(f"{spans[0].start * seconds:.2f} {spans[-1].end * seconds:.2f} {word}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("audio")
    parser.add_argument("--text", required=True)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    options = parser.parse_args()
    main(options.audio, options.text, options.model)
