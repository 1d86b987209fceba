"""Which recordings to transcribe, what to call them, and where their results go."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lattice.commands import require_writable
from lattice.commands.speech.options import SUFFIXES, type_of
from lattice.errors import InputError

_AUDIO = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph"}
_AUDIO |= {".m4a", ".aac", ".wma", ".amr", ".m4b", ".mka", ".webm", ".mp4", ".mkv", ".mov", ".avi"}
_AUDIO |= {".m4v", ".3gp", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".ogv", ".weba"}
_AUDIO |= {".mp2", ".mpga", ".ac3", ".aifc", ".ape", ".wv", ".w64", ".spx", ".gsm", ".3ga"}
"""What counts as a recording in a folder."""

_JOINABLE = "txt", "json", "ctm"
"""The formats that can hold several recordings."""


def find_recordings(given: Sequence[Path]) -> dict[str, Path]:
    """Return files by name: each its stem, or if another has that too, its path among the files."""
    files: dict[str, Path] = {}
    for path in given:
        found = _audio_in(path) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path}: holds no audio file")
        files |= {os.path.abspath(each): each for each in found}
    # A stem such as "a.wav" must not meet the longer name of another file either.
    uses = Counter(name.casefold() for path in files.values() for name in {path.stem, path.name})
    root = os.path.commonpath([os.path.dirname(each) for each in files])
    return {
        path.stem if uses[path.stem.casefold()] == 1 else os.path.relpath(whole, root): path
        for whole, path in files.items()
    }


def _audio_in(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Links are followed, unless they lead back to a folder `above`."""
    if any(each.is_relative_to(folder.resolve()) for each in above):
        return []
    found = []
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            found += _audio_in(path, (*above, folder.resolve()))
        elif path.suffix.lower() in _AUDIO and not path.name.startswith("."):
            found.append(path)
    return found


def plan_outputs(
    outputs: Sequence[str],
    kind: str | None,
    names: Sequence[str],
    inputs: Sequence[Path | None],
    overwrite: bool,
) -> tuple[dict[Path, str], dict[str, list[Path]]]:
    """Return the formats of the files for all recordings, and each recording's files in folders."""
    joint: dict[Path, str] = {}
    own: dict[str, list[Path]] = {name: [] for name in names}
    for output in outputs:
        if not (output.endswith(("/", os.sep)) or os.path.isdir(output)):
            joint[Path(output)] = type_of(Path(output), SUFFIXES, kind, inputs)
            continue
        for name in names:
            own[name].append(path := Path(output, name + SUFFIXES[kind or "txt"]))
            if path.exists() and not overwrite:
                raise InputError(f"{path} exists: pass --overwrite to replace it")
            path.parent.mkdir(parents=True, exist_ok=True)
            require_writable(path, [])
    for each in joint.values() if outputs else [kind or "txt"]:
        if len(names) > 1 and each not in _JOINABLE:
            raise InputError(
                f"{each} holds one recording, but there are {len(names)}: "
                f"pass -o FOLDER/ --format {each}"
            )
    return joint, own
