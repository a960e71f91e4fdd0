"""The media op family."""

from graphlax_media import files, image_decoding, image_encoding, wav  # noqa: F401
from graphlax_media.registry import family

__all__ = ["family"]
