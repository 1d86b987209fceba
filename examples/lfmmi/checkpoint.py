"""Files that a killed run never leaves half written."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from lattice import InputError

NAME, FORMAT_VERSION = "checkpoint.pt", 1
KEYS = {"format_version", "settings", "network", "graph", "words", "optimiser", "history"}


def write(path: Path, content: bytes) -> None:
    """Replace `path` in one step."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save(folder: Path, state: dict[str, Any]) -> None:
    """Store tensors and plain Python values, which load without running any code."""
    buffer = io.BytesIO()
    torch.save({**state, "format_version": FORMAT_VERSION}, buffer)
    write(folder / NAME, buffer.getvalue())


def load(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    try:
        state = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
        is_whole = zipfile.ZipFile(io.BytesIO(content)).testzip() is None  # torch checks no sums.
    except Exception:  # torch raises many kinds, by where the damage is.
        state, is_whole = {}, False
    if is_whole and (version := state.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path}: has format version {version}, but {FORMAT_VERSION} is expected")
    if not is_whole or KEYS - state.keys():
        raise InputError(f"{path}: damaged, or not a checkpoint of this recipe")
    return state


def resume(folder: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return what an earlier run with the same settings left in `folder`, if anything."""
    if not (folder / NAME).exists():
        return None
    state = load(folder)
    changes = [
        f"{name} was {state['settings'].get(name)}, and is now {value}"
        for name, value in settings.items()
        if state["settings"].get(name) != value
    ]
    if changes:
        raise InputError(
            f"{folder} holds a run with other settings ({'; '.join(changes)}). "
            "Choose another --out, or delete it"
        )
    return state
