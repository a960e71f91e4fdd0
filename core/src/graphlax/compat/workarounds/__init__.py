"""Emits JAX code that avoids the defects and the unsafe rewrites of JAX and XLA."""
