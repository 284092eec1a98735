"""Attention on the CPU, in blocks of queries by keys, on the tiles and the packing of `products`.

For each block, the mask first says which of its keys any query sees. Tiles then put the scores of
those into the workspace, a sweep over each row turns them into weights where they lie, and tiles
add up the rows that they weigh.

    forward    an item is a range of queries, which keeps its sums while the keys go by
    backward   an item is a whole head, where each block of keys keeps its sums while the queries
               go by. The gradient of the queries is added up in its result.

No result depends on the number of threads.
"""
