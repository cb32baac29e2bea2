"""Data sets for the examples."""

from nnlib.datasets.idx import mnist, read_idx
from nnlib.datasets.poetry import song_ci
from nnlib.datasets.tang_song_shi import shi

__all__ = ["mnist", "read_idx", "shi", "song_ci"]
