"""Weights that plain int8 would ruin, as `[N, K]`, and rows for them."""

import numpy as np

from helpers import normal

SIZES = np.geomspace(0.1, 50_000, 8, dtype=np.float32)


def mel_bank():
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, 42) - 1)
    hertz = np.linspace(0, 8000, 201)
    return np.float32([np.interp(hertz, edges[k : k + 3], [0, 1, 0]) for k in range(40)])


def spectra():
    """Powers that fall by 80 dB."""
    return np.float32(normal((32, 201)) ** 2 * np.geomspace(1e4, 1e-4, 201))


def fourier_basis():
    angles = np.outer(np.arange(33), np.arange(64)) * (2 * np.pi / 64)
    return np.float32(np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(64))


def tones():
    return np.float32(np.sin(np.outer(np.linspace(0.1, 3, 32), np.arange(64))))


def raw_features(width=8, outputs=64):
    """Rows whose features have sizes from 0.1 to 50,000, and weights to match."""
    sizes = np.geomspace(0.1, 50_000, width, dtype=np.float32)
    return normal((32, width), seed=1) * sizes, normal((outputs, width), seed=2) / sizes
