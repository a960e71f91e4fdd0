"""Describes model files and installed plugins, and compares a model with TensorFlow."""
