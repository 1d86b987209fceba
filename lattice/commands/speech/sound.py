"""Reading a recording of any rate, channels and length, without ever holding all of it."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import numpy.typing as npt
import scipy.signal

from lattice.errors import InputError

Samples = npt.NDArray[np.float32]
_BLOCK = 1 << 18
_MARGIN = 0.02
"""The seconds at each end of an excerpt that the resampling filter may reach."""
_CANCELLED = 0.1
"""Channels cancel if their sum has less than this share of their energy."""
_GAP, _NEW_CLOCK = 0.1, 10.0
"""Seconds by which a track's clock jumps. Where a format lets a clock start anew, as broadcasts do,
FFmpeg takes a long jump for that, and not for missing sound."""


class Recording:
    """The mean of a file's channels, or one of them, counting from 1.

    The file is read through once here, so that damage is found before a model spends time on it.
    """

    rate: int

    def __init__(self, path: Path, channel: int | None = None) -> None:
        self.path, self._channel, self._size = path, channel, 0
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: must be a file, not a folder or a pipe")
        products: Any = 0.0  # of each two channels
        for rate, block in _read(path):
            if channel is not None and not 1 <= channel <= block.shape[1]:
                raise InputError(
                    f"--channel is {channel}, but {path} has channels 1 to {block.shape[1]}"
                )
            if not np.isfinite(block).all():
                raise InputError(f"{path}: holds NaN or infinite samples")
            self.rate, self._size = rate, self._size + len(block)
            products += block.T @ block.astype(np.float64)
        if not self._size:
            raise InputError(f"{path}: holds no sound")
        self.seconds, energies = self._size / self.rate, products.diagonal()
        self.is_silent = not (energies.any() if channel is None else energies[channel - 1])
        if channel is None and products.sum() < _CANCELLED * energies.sum():
            self._channel = int(energies.argmax()) + 1
            warnings.warn(
                f"{path}: its channels cancel each other, so only channel {self._channel} is used",
                stacklevel=1,
            )

    def size_at(self, rate: int) -> int:
        return -(-self._size * rate // self.rate)

    def reader(self, rate: int) -> Callable[[int, int], Samples]:
        """Return a function from a begin and an end to the samples at `rate`. It reads forward, so
        no begin may be before the last one."""
        common = math.gcd(rate, self.rate)
        up, down, margin = rate // common, self.rate // common, math.ceil(_MARGIN * common)
        blocks, held, offset = self._blocks(), np.empty(0, np.float32), 0

        def read(begin: int, end: int) -> Samples:
            nonlocal held, offset
            # Both rates have a sample at each multiple of `up` and `down`, so no time is lost.
            first, last = max(begin // up - margin, 0), end // up + 1 + margin
            while offset + len(held) < last * down and (block := next(blocks, None)) is not None:
                passed = min(first * down - offset, len(held))
                held, offset = np.concatenate([held[passed:], block]), offset + passed
            own = held[first * down - offset : last * down - offset]
            resampled: Samples = scipy.signal.resample_poly(own, up, down)
            return resampled[begin - first * up : end - first * up]

        return read

    def _blocks(self) -> Iterator[Samples]:
        for _, block in _read(self.path):
            yield block.mean(1) if self._channel is None else block[:, self._channel - 1]


def _read(path: Path) -> Iterator[tuple[int, Samples]]:
    """Yield the rate and [samples, channels] blocks of a file's first sound track.

    FFmpeg reads it, since libsndfile silently ends some MP3s of variable rate early.
    """
    nowhere = {"protocol_whitelist": "none"}  # A playlist must not lead to other files or hosts.
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options=nowhere, metadata_errors="ignore") as media,
        ):
            if not media.streams.audio or not media.streams.audio[0].codec_context:
                raise ValueError("it has no sound track that FFmpeg decodes")
            yield from _as_it_begins(_placed(media, media.streams.audio[0]))
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{path}: not readable as audio: {reason}") from None


def _as_it_begins(placed: Iterator[tuple[float, Any]]) -> Iterator[tuple[int, Samples]]:
    """Fill the gaps with silence, and keep the first rate and channels: joined files may change."""

    def kind(each: tuple[float, Any]) -> tuple[float, int, str, str]:
        missing, frame = each
        return missing, frame.rate, frame.layout.name, frame.format.name

    rate, layout, filled = 0, None, 0
    for (missing, *_), run in itertools.groupby(placed, kind):
        _, first = next(run)
        rate, layout = rate or first.rate, layout or first.layout
        while size := min(round(missing * rate) - filled, _BLOCK):
            filled += size
            yield rate, np.zeros((size, len(layout.channels)), np.float32)
        resampler = av.AudioResampler("flt", layout, rate, _BLOCK)
        for frame in itertools.chain([first], (frame for _, frame in run), [None]):
            for block in resampler.resample(frame):
                yield rate, block.to_ndarray().reshape(block.samples, -1)


def _placed(media: Any, track: Any) -> Iterator[tuple[float, Any]]:
    """Yield each frame with the seconds of sound that are missing before it, in all.

    Sound may begin after the picture, or drop out in a call, but subtitles follow the clock.
    """
    start = float((track.start_time or 0) * (track.time_base or 0))
    missing, due = max(start - (media.start_time or 0) / av.time_base, 0.0), None
    may_restart = media.format.flags & av.format.Flags.ts_discont.value
    # A bare stream of frames, such as an MP3 file, has no clock: FFmpeg only guesses its times.
    has_clock = may_restart or not media.format.flags & av.format.Flags.generic_index.value
    for frame in _frames(media, track):
        if due is None:
            due = frame.time or 0.0
        elif has_clock and (gap := (frame.time or 0.0) - due) > _GAP:
            missing, due = missing + gap * (not may_restart or gap < _NEW_CLOCK), due + gap
        due += frame.samples / frame.rate
        yield missing, frame


def _frames(media: Any, track: Any) -> Iterator[Any]:
    for packet in media.demux(track):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if track.codec.canonical_name != "mp3":  # It may have tags between its frames.
                raise
