"""Which operators tracing keeps whole, and which it decomposes."""
