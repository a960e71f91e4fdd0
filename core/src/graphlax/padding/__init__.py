"""Turns a program with symbolic dimensions into one with static capacities and run-time sizes."""
