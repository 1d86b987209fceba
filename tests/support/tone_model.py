"""A tiny Hugging Face CTC model that hears each of its classes as one tone, and such audio."""

import json

import numpy as np
import torch
import transformers

RATE, FRAME = 16_000, 0.02


def tone(label, blank, frames, rate=RATE):
    """Whole periods fit a frame, so all frames of a tone look alike. The blank is silence."""
    times = np.arange(round(frames * FRAME * rate)) / rate
    return (label != blank) * 0.5 * np.sin(2 * np.pi * 150 * (label + 2) * times, dtype="float32")


def letter_tokenizer(folder, tokens):
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(tokens)}))
    pad = next(token for token in tokens if "pad" in token.lower())
    return transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), pad_token=pad)


def save_model(folder, tokenizer, classes, blank, edges=False, **options):
    """The encoder is random, and sees only its own frame. The head is solved for.

    With `edges`, it also knows the frames that overlap a tone and a silence.
    """
    torch.manual_seed(0)
    config = {
        "vocab_size": classes,
        "pad_token_id": blank,
        "hidden_size": 64,
        "num_hidden_layers": 0,
        "num_attention_heads": 1,
        "conv_dim": (16, 64),
        "conv_kernel": (40, 19),
        "conv_stride": (20, 16),
        "feat_extract_norm": "layer",
        "num_conv_pos_embeddings": 1,
        "num_conv_pos_embedding_groups": 1,
    }
    network = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**config, **options)).eval()
    with torch.no_grad():
        tones = torch.tensor(np.stack([tone(label, blank, 8) for label in range(classes)]))
        labels = [*range(classes)]
        if edges:
            is_early = torch.arange(tones.shape[1]) < 2 * FRAME * RATE
            tones = torch.cat([tones, tones * is_early, tones * ~is_early])
            labels += labels + [blank] * classes
        heard = network.wav2vec2(tones).last_hidden_state[:, 1]
        heard = torch.cat([heard, torch.ones(len(labels), 1)], 1)
        head = 10 * (torch.linalg.pinv(heard) @ torch.eye(classes)[labels]).T
        network.lm_head.weight.copy_(head[:, :-1])
        network.lm_head.bias.copy_(head[:, -1])
    features = transformers.Wav2Vec2FeatureExtractor(sampling_rate=RATE, do_normalize=False)
    for part in network, features, tokenizer:
        part.save_pretrained(folder)
    return str(folder)


def speak(words, blank, gap, rate=RATE):
    """Return the samples of words, each a list of labels, and each word's start and end."""
    plan, times = [(blank, 10)], []
    for labels in words:
        start = sum(frames for _, frames in plan)
        for label in labels:
            plan += [(label, 4), (blank, 3)]
        times.append((start * FRAME, (start + 7 * len(labels) - 3) * FRAME))
        plan += [*((label, 4) for label in gap), (blank, 8 + 3 * (len(times) % 4))]
    return np.concatenate([tone(label, blank, frames, rate) for label, frames in plan]), times
