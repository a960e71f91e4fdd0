"""The signal op family: Fourier transforms and audio features."""

from graphlax_signal import audio, fourier  # noqa: F401
from graphlax_signal.registry import family

__all__ = ["family"]
