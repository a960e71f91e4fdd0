"""The IR: JAX primitives in single-assignment form, with structured loops and branches."""
