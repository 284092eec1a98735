"""The bundle file, and the module that `load` makes of it."""
