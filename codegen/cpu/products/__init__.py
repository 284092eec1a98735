"""Matrix products on the CPU, blocked for the caches as in Goto's algorithm and in BLIS.

The *left* operand's elements are broadcast, and the *right* one's lie along vectors. They are `lhs`
and `rhs`, unless the schedule swaps them. A *step* is one multiply-add along the inner axis.

    for each item: a range of the rows and a block of the columns        `items`
      for each block of the inner axis                                   `loops`
        pack the block of the right operand, for the second cache        `packing`
        for each strip of the rows                                       `strips`
          pack the strip of the left operand, or read it where it lies
          for each tile of the strip: multiply in registers              `register_tiles`
          after the last block, run the epilogue on the strip            `epilogue`

The operation fixes the order of the additions. So none of this changes a bit of a product, and the
items can be cut to suit the number of threads.
"""
