"""Emits the IR as JAX primitives."""
