"""Convolutions on the CPU, on the register tiles of matrix products.

A *box* is a block of the output's positions, and its *patch* is the part of the image that they
read, padding included. The patch is packed once, and tiles then read each tap where it lies there,
through tables of offsets. So nothing is copied for each tap, as im2col would.

    for each item: some boxes, and a block of the columns                `forward`
      for each box, and each block of the channels
        pack the block of the filter, unless it is there                 `packing`
        pack the patch
        multiply directly                                                `tables`
        or else transform, and multiply plane by plane                   `winograd`, `planes`
      run the epilogue on each position of the box                       `epilogue`

A filter's gradient sums over the boxes instead, and has a row for each channel and tap: `gradient`.
"""
