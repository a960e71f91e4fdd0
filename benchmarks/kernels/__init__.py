"""Kernel benchmarks. Each module's `CASES` maps names to builders that take "small" or "large"."""

from collections.abc import Callable

from benchmarks.workloads.tables import Workload

Builder = Callable[[str], Workload]
