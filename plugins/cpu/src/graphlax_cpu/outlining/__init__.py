"""Outlines loops, and op sequences within loops, into regions that compile to one function."""
