"""Rules for operators that view or move elements, and compute none."""

from . import indexing, movement, strided, views  # noqa: F401 (each registers its rules)
