"""Lowers a graph to an IR program, by tracing the kernel of each node."""
