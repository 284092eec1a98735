"""What each PTX instruction computes. The `*_ops` modules add their rows to the table in `isa`."""
