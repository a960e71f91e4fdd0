"""Accessors for undocumented JAX interfaces. They import nothing else from graphlax."""
