"""Code generation: from a fusion to loops, and from loops to CPU or GPU code."""
