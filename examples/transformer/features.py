"""Prepares spectra for the model, in NumPy."""

import numpy as np


def normalise(power):
    """Compresses each frame's spectrum, and brings it to mean 0 and variance 1."""
    level = np.tanh(np.log1p(np.sqrt(power)) * 0.5)
    centred = level - level.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


def fade_in(times):
    """The gain of each frame."""
    return 1.0 - 0.5 * np.exp(-times * 0.25)


def prepare(power, width):
    frames = normalise(power)
    gains = fade_in(np.arange(len(frames), dtype=np.float32))
    return np.ascontiguousarray(frames[:, :: frames.shape[1] // width]) * gains[:, None]
