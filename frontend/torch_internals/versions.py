"""The releases of torch that the compiler works with. It relies on private parts of them."""

TORCH = ("2.13", "2.14")


def require_torch() -> None:
    """Call this before importing the compiler, which would fail far less clearly."""
    import torch

    if ".".join(torch.__version__.split(".")[:2]) not in TORCH:
        raise ImportError(
            f"Remelt compiles with torch {' or '.join(TORCH)}, but this is torch "
            f"{torch.__version__}. Install one of those: pip install 'torch=={TORCH[-1]}.*'. "
            "`remelt.runtime.load`, which runs bundles, does not need them."
        )
