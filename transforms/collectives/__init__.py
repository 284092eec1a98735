"""The passes that number collectives, lower them to starts and waits, and overlap them.

All ranks must send the same messages in the same order, though each compiles alone. So the first
two passes, which decide that, look only at what ranks share. The third is free to look at local
sizes, since it moves only computation.
"""

from .lower import LowerCollectives
from .number import NumberCollectives
from .overlap import OverlapCollectives

__all__ = ["LowerCollectives", "NumberCollectives", "OverlapCollectives"]
