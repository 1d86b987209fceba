"""Reading a recording of any rate, channels and length, without ever holding all of it."""

import itertools
import math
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


class Recording:
    """The mean of a file's channels, or one of them, counting from 1.

    The file is read through once here, so that damage is found before a model spends time on it.
    """

    rate: int

    def __init__(self, path: Path, channel: int | None = None) -> None:
        self.path, self._channel, self._size, self.is_silent = path, channel, 0, True
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: must be a file, not a folder or a pipe")
        for block in self._blocks():
            self._size += len(block)
            self.is_silent &= not block.any()
        if not self._size:
            raise InputError(f"{path}: holds no sound")
        self.seconds = self._size / self.rate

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
        path, channel = self.path, self._channel
        for rate, block in _read(path):
            self.rate = rate
            if channel is not None and not 1 <= channel <= block.shape[1]:
                raise InputError(
                    f"--channel is {channel}, but {path} has channels 1 to {block.shape[1]}"
                )
            if not np.isfinite(block).all():
                raise InputError(f"{path}: holds NaN or infinite samples")
            yield block.mean(1) if channel is None else block[:, channel - 1]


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
            track = media.streams.audio[0]
            # A video's sound may begin after its picture, by which subtitles are timed.
            start = (track.start_time or 0) * (track.time_base or 0)
            delay = round((start - (media.start_time or 0) / av.time_base) * track.rate)
            for at in range(0, delay, _BLOCK):
                yield track.rate, np.zeros((min(delay - at, _BLOCK), track.channels), np.float32)
            resampler = av.AudioResampler("flt", frame_size=_BLOCK)
            for frame in itertools.chain(_frames(media, track), [None]):
                for block in resampler.resample(frame):
                    yield block.rate, block.to_ndarray().reshape(block.samples, -1)
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{path}: not readable as audio: {reason}") from None


def _frames(media: Any, track: Any) -> Iterator[Any]:
    for packet in media.demux(track):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if track.codec.canonical_name != "mp3":  # It may have tags between its frames.
                raise
