"""Launch plans: the host program of a compiled graph, as data and as a Python function."""
