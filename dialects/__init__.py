"""The IR: the `melt` dialect, our view of the `torch` dialect, sizes and the machine model."""
