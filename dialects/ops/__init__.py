"""The operations of the `melt` dialect, a class each. `dialects/schema.py` explains the form.

Values are immutable tensors. An *index map* has one size expression for each axis of the tensor
that it addresses, in terms of d0, d1, ..., the index of the element being computed. So the map
`["d1", "d0"]` transposes, and `["2*d0 + 1"]` takes the elements at odd positions.
"""

from .attention import Attention
from .collectives import (
    Assume,
    Bucket,
    Collective,
    Communication,
    Start,
    Wait,
    verify_pending,
    waits,
)
from .convolutions import Convolve, Correlate, Windowed
from .elements import Bitcast, Cast, Constant, Elementwise, Iota, Philox, Random
from .host import Call, Draw, Fusion, Launch, Size
from .indexing import Concat, Gather, Indexed, Pad, Reshape, Scatter, View
from .memory import Alias, Empty, Free, Global, HasLoopOrder, Place, Store
from .products import Bilinear, Contract
from .reductions import PackBits, Reduce, Scan, UnpackBits
