"""Runs lowered programs: dispatch, executables, state and run-time errors."""
