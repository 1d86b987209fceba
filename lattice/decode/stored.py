"""The version of this package's pickles."""

from typing import Any

from lattice.errors import InputError

FORMAT_VERSION = 1
"""Of language models, decoders and hypotheses. Every earlier version must stay readable."""


def require_known_version(state: dict[str, Any], what: str) -> None:
    if state["version"] > FORMAT_VERSION:
        raise InputError(
            f"this {what} was saved in format {state['version']}, but this release of lattice "
            f"reads up to format {FORMAT_VERSION}: upgrade lattice"
        )
