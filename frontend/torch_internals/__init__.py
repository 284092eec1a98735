"""The private parts of torch that the compiler uses, and its patches of torch.

Those that the runtime needs too are in `runtime/torch_internals.py`. No other file may name one.
Each has a test in `test/frontend/torch_internals`, which fails when torch changes it.
"""
