"""The real tables on which k-means is compared with its peers. Half of them took no part in any tuning."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import data, media, vectors


class RealSet(NamedTuple):
    """`load_matrix(row_count)` returns the rows. `share` is their number relative to the benchmark's `--rows`."""

    title: str
    load_matrix: Callable
    share: float
    ks: tuple


def _load_flights(row_count):
    return np.concatenate(list(data.resample_rows(data.read_flights(), row_count)))


_NARROW_KS = 5, 20, 100

NARROW = [
    RealSet("Flights", _load_flights, 1, _NARROW_KS),
    RealSet("Pixels", partial(media.load_pixels, media.NATURE), 1, _NARROW_KS),
]
NARROW_KEPT_ASIDE = [
    RealSet("Speech waveforms", partial(media.load_waveforms, media.SPEECH, width=8), 1, _NARROW_KS),
    RealSet("Music bands", partial(media.load_spectra, media.MUSIC, width=6), 1, _NARROW_KS),
    RealSet("Small patches", partial(vectors.load_patches, shape=(4, 4)), 1, _NARROW_KS),
]
VECTORS = [
    RealSet("Gray patches", vectors.load_patches, 0.1, (256,)),
    RealSet("Color patches", partial(media.load_color_patches, media.NATURE, side=8), 0.05, (512,)),
    RealSet("Speech spectra", partial(media.load_spectra, media.SPEECH, width=64), 0.05, (300,)),
    RealSet("Images", lambda row_count: vectors.load_images()[:row_count], 0.006, (256,)),
]
VECTORS_KEPT_ASIDE = [
    RealSet("Wallpaper patches", partial(media.load_color_patches, media.WALLPAPERS, side=4), 0.5, (200,)),
    RealSet("Music spectra", partial(media.load_spectra, media.MUSIC, width=128), 0.1, (400,)),
    RealSet("Token embeddings", vectors.load_token_embeddings, 0.05, (300,)),
]
