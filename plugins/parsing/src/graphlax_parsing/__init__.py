"""The parsing op family."""

from graphlax_parsing import compression, csv_records, encodings, examples, tensors  # noqa: F401
from graphlax_parsing.registry import family

__all__ = ["family"]
