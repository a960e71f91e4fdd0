"""Symbolic dimensions, whose comparisons are proved or else speculated under a guard."""
