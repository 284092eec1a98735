"""Rewrites of a graph before or while it is traced, where tracing would not follow eager."""
