"""
Real rows as Float32 matrices, cut from the photographs and the recordings of four Debian packages.

The photographs are those of `mate-backgrounds` (MATE) and `plasma-workspace-wallpapers` (KDE). The recordings are those
of `asterisk-core-sounds-en-wav` (Allison Smith) and `asterisk-moh-opsound-wav` (Opsound).
"""

import wave
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

NATURE = "backgrounds/mate/nature/*.jpg"
WALLPAPERS = "wallpapers/*/contents/images/2560x1600.jpg"
SPEECH = "asterisk/sounds/en_US_f_Allison/**/*.wav"
MUSIC = "asterisk/moh/*.wav"


def load_pixels(pattern, row_count):
    """The color and the position of random pixels of the photographs that match `pattern`, one after the other."""
    return np.concatenate(
        [
            np.column_stack([photograph[*positions.T], positions / photograph.shape[:2]]).astype("f4")
            for photograph, positions in _draw_positions(pattern, row_count, margin=0)
        ]
    )


def load_color_patches(pattern, row_count, side):
    """Random squares of `side` by `side` pixels in three colors. They are not centered."""
    return np.concatenate(
        [
            sliding_window_view(photograph, (side, side), axis=(0, 1))[*positions.T].reshape(len(positions), -1)
            for photograph, positions in _draw_positions(pattern, row_count, margin=side - 1)
        ],
        dtype="f4",
    )


def load_waveforms(pattern, row_count, width):
    """Runs of `width` consecutive samples of the recordings that match `pattern`. They have long tails."""
    windows = sliding_window_view(_read_recordings(pattern), width)
    return windows[np.linspace(0, len(windows) - 1, row_count).astype(int)]


def load_spectra(pattern, row_count, width):
    """The magnitudes of `width` frequencies in short frames. They are positive and have long tails."""
    windows = sliding_window_view(_read_recordings(pattern), 2 * width)
    starts = np.linspace(0, len(windows) - 1, row_count).astype(int)
    taper = np.hanning(2 * width).astype("f4")
    spectra = (np.abs(np.fft.rfft(windows[chunk] * taper))[:, 1:] for chunk in np.array_split(starts, 50))
    return np.concatenate(list(spectra), dtype="f4")


def _find_files(pattern):
    paths = sorted(Path("/usr/share").glob(pattern))
    if not paths:
        raise FileNotFoundError(f"No file matches /usr/share/{pattern}. Install the packages that {__file__} names.")
    return paths


def _draw_positions(pattern, row_count, margin):
    from PIL import Image

    paths = _find_files(pattern)
    random = np.random.default_rng(0)
    for path, count in zip(paths, np.diff(np.linspace(0, row_count, len(paths) + 1).astype(int)), strict=True):
        photograph = np.asarray(Image.open(path).convert("RGB"))
        yield photograph, random.integers(np.array(photograph.shape[:2]) - margin, size=(count, 2))


def _read_recordings(pattern):
    recordings = []
    for path in _find_files(pattern):
        with wave.open(str(path)) as file:
            recordings.append(np.frombuffer(file.readframes(file.getnframes()), "<i2"))
    return np.concatenate(recordings, dtype="f4")
