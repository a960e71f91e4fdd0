"""Converts GraphDef and FunctionDef messages to `Graph` objects."""
