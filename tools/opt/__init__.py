"""`remelt-opt`: reads IR, runs passes on it and prints it, as `mlir-opt` does."""
