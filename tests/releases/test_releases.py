"""What each release stored still loads, and programs written against it still run."""

import inspect
import io
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import lattice
from tests.releases import samples

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/samples.json"))
LAST = Path(__file__).parent / "5e96dbf"
REFUSING = lattice.decode.Stream, lattice.decode.TransducerStream, lattice.decode.CTCPrefixScorer
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def record(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_as_recorded(release, loaded):
    recorded = record(release, "samples")
    for name, sample in loaded.items():
        found = samples.describe(sample)
        # A layout is never stored, and a module may show options that it did not.
        texts = (re.sub(r"\w+ layout", "", each["text"]) for each in (found, recorded[name]))
        shown, stored = (re.split(r"[(),\n]", text) for text in texts)
        kept = [part for part in shown if part in stored or "=" not in part]
        assert sorted(kept) == sorted(stored), name
        assert found["numbers"] == pytest.approx(recorded[name]["numbers"], abs=1e-11), name


@every_release
@pytest.mark.parametrize("file", ["samples.pickle", "samples.pt"])
def test_every_stored_object_loads_whole(release, file):
    with (release / file).open("rb") as stream:
        is_pickle = file.endswith("pickle")
        loaded = pickle.load(stream) if is_pickle else torch.load(stream, weights_only=False)
    assert loaded.keys() == record(release, "samples").keys()
    assert_as_recorded(release, loaded)
    assert_as_recorded(release, pickle.loads(pickle.dumps(loaded)))


@every_release
def test_graphs_and_allowed_modules_load_with_weights_only(release):
    loaded = torch.load(release / "weights_only.pt", weights_only=True)
    stored = pickle.loads((release / "samples.pickle").read_bytes()).items()
    assert set(loaded) == {name for name, each in stored if isinstance(each, samples.WEIGHTS_ONLY)}
    with torch.serialization.safe_globals([lattice.losses.RNNTLoss]):
        loaded["RNNTLoss"] = torch.load(release / "module.pt", weights_only=True)
    assert_as_recorded(release, loaded)


@every_release
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_state_dicts_load_into_new_and_stored_modules(release, assign, is_stored):
    stored = release / "samples.pickle"
    modules = pickle.loads(stored.read_bytes()) if is_stored else samples.make_samples()
    for name, state in torch.load(release / "states.pt", weights_only=True).items():
        for parameter in modules[name].parameters():
            parameter.detach().zero_()
        modules[name].load_state_dict(state, assign=assign)
        assert_as_recorded(release, {name: modules[name]})


@every_release
def test_pickled_functions_are_todays(release):
    today = dict(samples.public())
    for name, function in pickle.loads((release / "functions.pickle").read_bytes()).items():
        assert function is today[name]


def test_new_pickles_name_only_public_paths():
    named, public = set(), dict(samples.public())

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    stored = pickle.loads((LAST / "samples.pickle").read_bytes())
    Listing(io.BytesIO(pickle.dumps([samples.make_samples(), stored, public]))).load()
    assert {each for each in named if each.startswith("lattice")} == public.keys()


def test_every_public_class_has_a_sample():
    classes = {value for _, value in samples.public() if isinstance(value, type)}
    sampled = {type(each) for each in samples.make_samples().values()}
    assert classes - sampled == {lattice.compat.pychain.ChainFunction, *REFUSING}  # No instances


@pytest.mark.parametrize("kind", REFUSING)
def test_a_search_under_way_refuses_to_be_pickled(kind):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(object.__new__(kind))


def test_every_released_call_still_binds():
    """A signature may gain parameters, if they have defaults and move no old one."""
    today = samples.signatures()
    for name, old in record(LAST, "signatures").items():
        if name == "lattice.Tropical.rank":  # No page showed it.
            continue
        new = today[name]
        if name == "lattice.decode.ctc_decoder":  # The changelog has these defaults' upgrade steps.
            old.remove(["blank", "KEYWORD_ONLY", "0"])
            old.remove(["beam", "KEYWORD_ONLY", "8.0"])
        if old is None:
            continue
        positional = [each for each in old if each[1] != "KEYWORD_ONLY"]
        assert new[: len(positional)] == positional, name
        assert [each for each in old if each not in new] == [], name
        assert all(each[2] != repr(inspect.Parameter.empty) for each in new if each not in old)


@pytest.mark.parametrize(
    "blocks",
    [pytest.param(blocks, id=page) for page, blocks in record(LAST, "docs").items()],
)
def test_the_code_in_released_docs_runs(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in blocks:
        exec(code, namespace)


@every_release
@pytest.mark.slow
def test_the_recipes_checkpoint_transcribes_and_resumes(release, tmp_path, monkeypatch, capsys):
    soundfile, _, _ = map(pytest.importorskip, ("soundfile", "matplotlib", "tqdm"))
    monkeypatch.setattr(sys, "path", [str(samples.ROOT / "examples/lfmmi"), *sys.path])
    import run
    import transcribe

    shutil.copy(release / "checkpoint.pt", tmp_path)
    soundfile.write(tmp_path / "a.wav", samples.numbers(8000).numpy() / 9, 8000)
    assert transcribe.main([str(tmp_path), str(tmp_path / "a.wav")]) == 0
    assert capsys.readouterr().out.startswith(f"{tmp_path / 'a.wav'}\t")
    run.main(["--width=2", "--epochs=1", "--out", str(tmp_path)])
    assert (tmp_path / "results.json").exists()
    resumed, stored = (torch.load(each / "checkpoint.pt") for each in (tmp_path, release))
    torch.testing.assert_close(resumed["network"], stored["network"], rtol=0, atol=0)
    assert resumed["history"] == stored["history"]  # Training again would have taken other times.
