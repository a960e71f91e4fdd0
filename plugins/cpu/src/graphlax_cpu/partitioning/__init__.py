"""Splits a program into partitions that run on separate threads."""
