"""Token tables and tokenizers."""

import io
import json
import pickle

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.decode import LanguageModel, ctc_decoder, mwer_loss
from lattice.graphs import read_symbols
from tests.support.decoding import first, hears
from tests.support.relations import as_users_save

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("heard", "text"),
    [
        (["the", "Ġcaf", "Ã©"], "the café"),
        (["the", "Ġ", "é±", "»", "Ġx"], "the 鱻 x"),
        (["the", "and@@", "y"], "the andy"),
        (["the</w>", "and", "y</w>", "<</w>"], "the andy <"),
        (["the▁", "and", "y▁"], "the andy"),
        (["the", "<space>", "and", "y"], "the andy"),
        (["the", "and", "##y"], "the andy"),
        (["a", "|", "b", " ", "c"], "a|b c"),
        (["▁a", "|", "[...]", "<unk>", "▁c"], "a|[...] c"),
        (["Ġ", "|", "a"], "Ġ a"),
        (["and@@", "y", "天", "气"], "andy 天气"),
        (["天", "气", "and", "##y"], "天气 andy"),
        (["▁we", "▁", "#1"], "we #1"),
    ],
)
def test_each_convention_of_tables(heard, text):
    tokens = ["<blank>", *heard]
    assert first(ctc_decoder(tokens), hears(heard, tokens)).text == text


def test_an_unclear_table_is_refused():
    for tokens, message in [
        (["<blk>", "▁a", "##b"], "mark words in two ways, as '▁a' and '##b' do"),
        (["a", "|", "<pad>", "[PAD]"], r"the blank may be '<pad>' or '\[PAD\]'"),
        ({"eng": {"<pad>": 0}, "fra": {"<pad>": 0}}, r"for each language \('eng', 'fra'\)"),
        ([*"abc ", "_"], "no token is a blank"),
        ([*" abc"], "blank=, which is 4 if it follows"),
        (["E 900", "T 800"], "none has column 0. If the numbers are counts"),
    ]:
        with pytest.raises(InputError, match=message):
            ctc_decoder(tokens)


def test_the_blank_is_found_by_its_name():
    tokens, scores = ["<unk>", "|", "a", "b", "<pad>"], torch.randn(1, 6, 5).log_softmax(2)
    losses = [
        mwer_loss(scores, ctc_decoder(tokens, **options)(scores, nbest=4), ["a b"])
        for options in ({}, {"blank": 4}, {"blank": 0})
    ]
    assert losses[0] == losses[1] != losses[2]
    assert "blank=2" in repr(ctc_decoder(["<pad>", "|", "<blank>"]))
    assert "blank=2" in repr(ctc_decoder(["a", "|", "<epsilon>"]))
    assert "blank=0" in repr(ctc_decoder(["<s>", "<pad>", "</s>", "|"]))  # as in fairseq


def test_a_tables_file_or_lines(tmp_path):
    tokens, path = ["<blk>", "▁THE", "▁CAT"], tmp_path / "tokens.txt"
    numbered = "".join(f"{name} {at}\n" for at, name in enumerate([*tokens, "#0", "#1"]))
    scores = hears(tokens[1:], tokens)
    for content in (
        *as_users_save(numbered),
        "\ufeff<blk> \r\n▁THE\r\n▁CAT\r\n\r\n".encode(),
        "<blk>\t0\n▁THE\t-0\n▁CAT\t-1.5\n".encode(),
    ):
        path.write_bytes(content)
        assert first(ctc_decoder(path), scores).text == "THE CAT"
    path.write_text(numbered, encoding="utf-8")
    (tmp_path / "vocab.json").write_text(json.dumps({name: at for at, name in enumerate(tokens)}))
    lines = numbered.splitlines(), numbered.splitlines(True), [f"{each}\n" for each in tokens]
    for given in *lines, read_symbols(path), str(path), tmp_path / "vocab.json":
        assert first(ctc_decoder(given), scores).text == "THE CAT"
    with pytest.raises(InputError, match="scores has 2 columns, but there are 5 tokens"):
        ctc_decoder(path)(scores[..., :2])
    for text in "<blk> 0\n  1\na 2\n", "<blk> 0\n 1\na 2\n", "<blk>\n \na\n":
        path.write_text(text)
        assert first(ctc_decoder(path), hears([2, 1, 2], "abc")).text == "a a"
    for text, message in ("a\n\nb", "line 2 is empty"), ("a 0\nb 1\nc", "line 3 is 'c'"):
        path.write_text(text)
        with pytest.raises(InputError, match=rf"tokens\.txt: {message}"):
            ctc_decoder(path)


WORDS = (
    "the The cat sat Thornton's café naïve 鱻 天气 삼성 привет 3.14 well-known I don't 😀 a|b #1"
)
AROUND = ["{}"] * 6 + ["{}.", "{},", '"{}"', "({})?", "{}\u2019s", "{} !"]


def random_texts(count, words):
    rng = np.random.default_rng(0)

    def word():
        made = "".join(rng.choice(list("abcdeKLM'"), rng.integers(1, 14)))
        return rng.choice(AROUND).format(made if rng.random() < 0.3 else rng.choice(words))

    return [" ".join(word() for _ in range(rng.integers(1, 9))) for _ in range(count)]


def trained(kind):
    """Return a small tokenizer of one kind, made by the library's own trainers."""
    lib = pytest.importorskip("tokenizers")
    models, cuts, decoders, trainers = lib.models, lib.pre_tokenizers, lib.decoders, lib.trainers
    options = {"vocab_size": 400, "special_tokens": ["<pad>", "<unk>"], "show_progress": False}
    bytes_, text = [f"<0x{at:02X}>" for at in range(256)], random_texts(200, WORDS.split())
    fallback = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    model, cut, decoder, trainer = {
        "byte level": (
            models.BPE(),
            cuts.ByteLevel(False),
            decoders.ByteLevel(),
            trainers.BpeTrainer(**options, initial_alphabet=cuts.ByteLevel.alphabet()),
        ),
        "unigram": (
            models.Unigram(),
            cuts.Metaspace(),
            decoders.Metaspace(),
            trainers.UnigramTrainer(**options),
        ),
        "word piece": (
            models.WordPiece(),
            cuts.BertPreTokenizer(),
            decoders.WordPiece(),
            trainers.WordPieceTrainer(**options),
        ),
        "suffix": (
            models.BPE(),
            cuts.WhitespaceSplit(),
            decoders.BPEDecoder(),
            trainers.BpeTrainer(**options, end_of_word_suffix="</w>"),
        ),
        "byte fallback": (
            models.BPE(byte_fallback=True),
            cuts.Metaspace(),
            decoders.Sequence(fallback),
            trainers.BpeTrainer(**options),
        ),
    }[kind]
    tokenizer = lib.Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = cut, decoder
    if kind != "byte fallback":
        tokenizer.train_from_iterator(text, trainer)
        return tokenizer
    tokenizer.train_from_iterator([each for each in text if each.isascii()], trainer)
    state = json.loads(tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    vocabulary |= {name: len(vocabulary) + at for at, name in enumerate(bytes_)}
    return lib.Tokenizer.from_str(json.dumps(state))


def check_texts(tokenizer, encode, decode, count, **options):
    """Sure scores give the tokenizer's text, whatever the language model and unspoken hotwords."""
    plain = ctc_decoder(tokenizer, **options)
    blank, size = (
        plain.__getstate__()["arguments"]["blank"],
        len(plain.__getstate__()["arguments"]["tokens"]),
    )
    lm = LanguageModel.estimate(["the cat sat", "the 天气 don't", "i sat"])
    decoders = plain, ctc_decoder(tokenizer, lm, **options), pickle.loads(pickle.dumps(plain))
    for text in random_texts(count, WORDS.split()):
        labels = encode(text)
        scores = hears(labels, range(size), blank=blank).float()
        for decoder in decoders:
            for hotwords in (), {"the cat sat bed": 100, "Lab": 100, "Thorn": 5}:
                found = first(decoder, scores, hotwords=hotwords)
                assert found.text == decode(labels) == decode(found.output_labels)
                assert len(found.spans) == len(found.words)


@pytest.mark.parametrize("kind", ["byte level", "unigram", "word piece", "suffix", "byte fallback"])
def test_sure_scores_give_the_tokenizers_text(tmp_path, kind):
    tokenizer = trained(kind)

    def encode(text):
        return tokenizer.encode(text).ids

    check_texts(tokenizer, encode, tokenizer.decode, 25)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check_texts(tmp_path / "tokenizer.json", encode, tokenizer.decode, 3)
    if kind != "word piece":  # Only its tokenizer knows to close up a full stop.
        check_texts(tokenizer.get_vocab(), encode, tokenizer.decode, 25)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:the tokens cannot spell")
@pytest.mark.parametrize(
    "name",
    [
        "facebook/wav2vec2-base-960h",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-cased",
    ],
)
def test_sure_scores_give_a_published_tokenizers_text(name):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    case, options = (str.upper, {"group_tokens": False}) if "wav2" in name else (str, {})
    check_texts(
        tokenizer,
        lambda text: tokenizer.encode(case(text)),
        lambda labels: tokenizer.decode(labels, skip_special_tokens=True, **options),
        12,
        **{"blank": len(tokenizer)} if "gpt2" in name else {},
    )


@pytest.mark.slow
def test_a_ctc_tokenizer_with_more_tokens_than_columns(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokens, file = ["A", "B", "|", "[UNK]", "[PAD]"], io.BytesIO()
    (tmp_path / "vocab.json").write_text(json.dumps({name: at for at, name in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        tmp_path / "vocab.json", unk_token="[UNK]", pad_token="[PAD]", do_lower_case=True
    )
    scores = hears("AA|B|", tokens, blank=4)
    assert len(tokenizer) == 7
    assert first(ctc_decoder(tokenizer.get_vocab(), blank=4), scores).text == "AA B"
    torch.save(ctc_decoder(tokenizer), file)
    file.seek(0)
    assert first(torch.load(file, weights_only=True), scores).text == "aa b"


@pytest.mark.slow
def test_a_tokenizer_that_drops_a_lone_byte():
    tokenizer, text = pytest.importorskip("transformers").ByT5Tokenizer(), "naïve 天气 😀"
    scores = hears(tokenizer.encode(text), range(len(tokenizer)))
    assert first(ctc_decoder(tokenizer), scores).text == text
