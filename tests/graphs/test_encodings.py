"""Every reader turns bytes into text in the same way."""

import gzip
import io

import pytest

from lattice import InputError
from lattice.graphs import read_ark, read_arpa, read_fst, read_lexicon, read_symbols, read_text
from tests.support.fst_files import binary, binary_table

pytestmark = pytest.mark.filterwarnings("error")

ARPA = "\\data\\\nngram 1=2\n\\1-grams:\n-0.3 @\n-0.3 </s>\n\\end\\\n"
WORDS = ["café", "l\u2019œil", "你好", "ソ", "да", "🙂"]


def word_of_fst(path, **options):
    graph = read_fst(path, symbols=WORDS, **options)
    return graph.symbols.decode(graph.label)


def words_of_tables(path, **options):
    path.with_name("g").write_bytes("0 1 1\n1\n".encode(options.get("encoding", "ascii")))
    return read_fst(path.with_name("g"), symbols=path, **options).symbols


def keys(path, **options):
    path.with_name("g.fst").write_bytes(binary())
    return [key for key, _ in read_ark(path, **options)][:1]


TEXTS = {
    "text": ("@", lambda path, **options: [read_text(path, **options)]),
    "lexicon": ("@ a b\n", lambda path, **options: read_lexicon(path, **options).words),
    "arpa": (ARPA, lambda path, **options: read_arpa(path, **options).symbols),
    "symbols": ("<eps> 0\n@ 1\n", read_symbols),
    "fst": ("0 1 @\n1\n", word_of_fst),
    "the table of an fst": ("@ 1\n", words_of_tables),
    "archive": ("@ \n0 1 1 1\n1\n\n@2 \n0\n\n", keys),
    "script": ("@ g.fst\n@2 g.fst\n", keys),
}
BINARIES = {
    "table": (lambda word: binary_table([(word, 1)]), read_symbols),
    "fst": (
        lambda word: binary(tables=[[(word, 1)]] * 2),
        lambda path, **options: read_fst(path, **options).symbols,
    ),
    "archive": (lambda word: (word + b" " + binary()) * 2, keys),
}
every_text = pytest.mark.parametrize("kind", TEXTS)


@pytest.fixture
def read(tmp_path):
    def read(kind, word, saved_as, pack=bytes, **options):
        template, reader = TEXTS[kind]
        (tmp_path / "f").write_bytes(pack(template.replace("@", word).encode(saved_as)))
        return list(reader(tmp_path / "f", **options))

    return read


@every_text
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_unicode_needs_no_option_and_gives_no_warning(read, kind, pack):
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-32":
        assert read(kind, "🙂", encoding, pack) == ["🙂"]
    for encoding in "utf-16-be", "utf-32-be":
        marked = "\ufeff".encode(encoding).__add__
        assert read(kind, "да", encoding, lambda data, m=marked: pack(m(data))) == ["да"]


@every_text
def test_any_encoding_may_be_given(read, kind):
    pairs = [("你好", "gbk"), ("ソ", "shift_jis"), ("да", "koi8-r"), ("café", "latin-1")]
    for word, encoding in [*pairs, ("да", "utf-16-le"), ("да", "utf-16"), ("да", "utf-8-sig")]:
        assert read(kind, word, encoding, encoding=encoding) == [word]
    assert read(kind, "да", "utf-8-sig", encoding="utf-8") == ["да"]


@every_text
@pytest.mark.parametrize(
    ("word", "encoding"), [("café", "cp1252"), ("你好", "gbk"), ("да", "cp1251")]
)
def test_other_text_is_refused_until_its_encoding_is_given(read, kind, word, encoding):
    with pytest.raises(InputError, match=r"f: .* is not text in utf-8: .*encoding="):
        read(kind, word, encoding)


@every_text
def test_a_bom_overrules_the_encoding(read, kind):
    for saved_as in "utf-8-sig", "utf-16":
        assert read(kind, "да", saved_as, encoding="latin-1") == ["да"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_joined_files_read_as_one(tmp_path, encoding, end):
    def joined(*texts):
        parts = (text.replace("\n", end).encode(encoding) for text in texts)
        (tmp_path / "f").write_bytes(b"".join(parts))
        return tmp_path / "f"

    assert list(read_lexicon(joined("a b\n", "", "c\ufeffd e\n")).words) == ["a", "c\ufeffd"]
    assert dict(read_symbols(joined("a 1\n", "b 2\n"))) == {"a": 0, "b": 1}
    assert read_fst(joined("0 1 1\n", "1 2 2\n2\n")).num_arcs == 2
    assert [key for key, _ in read_ark(joined("a \n0\n\n", "b \n0\n\n"))] == ["a", "b"]


@every_text
def test_a_wrong_encoding_is_refused(read, kind):
    with pytest.raises(InputError, match=r"f: .*b'\\xe9' is not text in utf-8"):
        read(kind, "café", "latin-1", encoding="utf-8")


@pytest.mark.parametrize("name", ["klingon", "hex", "", 8])
def test_an_unknown_encoding_is_refused_at_the_call(name):
    for reader in read_ark, read_arpa, read_fst, read_lexicon, read_symbols, read_text:
        with pytest.raises(InputError, match=f"encoding is {name!r}, but must name"):
            reader(__file__, encoding=name)


@pytest.mark.parametrize("kind", BINARIES)
def test_names_in_binary_files(tmp_path, kind):
    (content, reader), path = BINARIES[kind], tmp_path / "f"
    path.write_bytes(content("你好".encode("gbk")))
    assert list(reader(path, encoding="gbk")) == ["你好"]
    with pytest.raises(InputError, match="encoding="):
        reader(path)
    path.write_bytes(content("你好".encode()))
    assert list(reader(path)) == ["你好"]


def test_a_stored_symbol_may_hold_anything(tmp_path):
    names = ["\ufeffa", "\0", "", "a\nb", "\n", "é"]
    table = binary_table([(name.encode(), at) for at, name in enumerate(names, 1)])
    (tmp_path / "f").write_bytes(table)
    assert list(read_symbols(tmp_path / "f")) == names


def test_one_stray_byte_is_refused_with_its_line(tmp_path):
    (tmp_path / "f").write_bytes("é EY\r\n".encode() + "à AA\r\n".encode("latin-1"))
    with pytest.raises(InputError, match=r"line 2: .* is not text in utf-8.*encoding="):
        read_lexicon(tmp_path / "f")


def test_read_text_takes_no_other_argument():
    for file in 3, io.StringIO("a"), b"a":
        with pytest.raises(InputError, match="file must be a path or a binary file"):
            read_text(file)
