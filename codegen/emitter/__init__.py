"""Builds scalar and vector code in upstream's dialects, for either target."""
