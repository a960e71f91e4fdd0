"""Rewrites of ops into equivalent forms that the CPU backend of XLA runs faster."""
