"""Joins compiled forwards and backwards under torch's autograd."""
