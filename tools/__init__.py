"""What people run: the `remelt` command, `remelt-opt`, and `remelt.explain` with its page."""
