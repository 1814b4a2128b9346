"""Recordings to a model's input."""

import io
import os
from typing import Any

import numpy as np
import soundfile
import soxr

from planforge.errors import PlanforgeError
from planforge.io.frames import Array
from planforge.processing.encoded import Encoded, Encoder, described
from planforge.processing.settings import AudioSettings
from planforge.shapes.signature import Signature

_MOST_VALUES = 1 << 27  # half a gigabyte


class AudioEncoder(Encoder):
    def __init__(self, settings: AudioSettings, signature: Signature) -> None:
        waves = [s for s in signature.inputs if "mask" not in s.name.lower()]
        shaped = all(len(spec.dims) == 2 for spec in signature.inputs)
        if len(waves) != 1 or not shaped or np.dtype(waves[0].dtype).kind != "f":
            raise PlanforgeError(
                "recordings can fill a waveform of [batch, samples] and its mask, but the model "
                f"takes {', '.join(map(str, signature.inputs))}. Use data.loader, or save .npz "
                "files."
            )
        self._settings, self._inputs, self._wave = settings, signature.inputs, waves[0]

    def encode(self, item: Any, origin: str) -> Encoded:
        """`item` is a file's path or bytes, or an array of floats at the model's rate."""
        if isinstance(item, (str, os.PathLike, bytes)):
            wave = self._read(item, origin)
        elif isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind == "f":
            wave = item
        else:
            raise PlanforgeError(
                f"{origin} is {described(item)}, but the model takes audio. Pass a file's path or "
                f"bytes, or one channel of floats at {self._settings.rate} samples a second."
            )
        if not wave.size or not np.isfinite(wave).all():
            raise PlanforgeError(f"{origin} is empty, or holds NaN. Mend or remove it.")
        if self._settings.normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        filled = {s: wave if s == self._wave else np.ones(len(wave)) for s in self._inputs}
        return Encoded({s.name: values[None].astype(s.dtype) for s, values in filled.items()})

    def _read(self, item: str | os.PathLike[str] | bytes, origin: str) -> Array:
        try:
            with (
                io.BytesIO(item) if isinstance(item, bytes) else open(item, "rb") as stream,
                soundfile.SoundFile(stream) as file,
            ):
                if file.frames * file.channels > _MOST_VALUES:
                    raise ValueError(f"it has over {_MOST_VALUES:,} values, which is the limit")
                wave, rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
        except (OSError, ValueError, soundfile.SoundFileError) as error:
            raise PlanforgeError(
                f"{origin} cannot be read as audio: {getattr(error, 'error_string', error)} "
                "Use WAV, FLAC, Ogg or MP3."
            ) from None
        wanted = self._settings.rate
        return np.asarray(wave if rate == wanted else soxr.resample(wave, rate, wanted))
