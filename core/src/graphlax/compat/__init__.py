"""The reliances on undocumented behavior of JAX and XLA. `reliances.py` lists them."""
