"""The importer of SavedModels, GraphDefs and checkpoints. It does not import TensorFlow."""

from graphlax.importers.saved_model import plugin

__all__ = ["plugin"]
