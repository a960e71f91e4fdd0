"""Runs a subgraph in NumPy, while that costs less than compiling it."""
