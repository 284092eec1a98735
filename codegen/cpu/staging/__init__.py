"""Nests whose vectors lie *across* rows, since the rows are short or awkward to index.

Take a softmax over 100000x5. A vector along a row would leave most lanes idle, and end in a sum of
its lanes. Instead, 32 rows are transposed into a *tile* of 5 vectors, so that each lane has a row
of its own. The loops over the row then run as they would for a single one: their indices are
scalars, and nothing crosses lanes. Results pass through a tile in the other direction.

    windows    which elements pass through which tile
    copies     fills and empties a tile
    schedule   the fields of such a nest
    choice     picks the axis for the lanes, if any beats the last
    loops      builds the code
"""
