"""Rules for special functions."""

from . import bessel, gamma_erf, orthogonal  # noqa: F401 (each registers its rules)
