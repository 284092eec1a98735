"""Loop nests: what a fusion computes, before it is mapped onto any machine."""
