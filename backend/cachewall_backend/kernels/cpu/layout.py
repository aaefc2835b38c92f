"""The layout of the integer arrays that describe a step to the CPU kernels.

`spans` has a row for each sequence, and `tables` has the pages of all their block tables, end to end. A `pool` is one
layer of the KV store, flat. Each of its slots has one token's keys and then its values.

Numba's disk cache does not notice a change to this file. Delete the kernels' `__pycache__` after making one.
"""

# The columns of `spans`.
SPAN_START = 0  # the first position that it writes
SPAN_END = 1
SPAN_FIRST_ROW = 2  # among the step's tokens
SPAN_FIRST_PAGE = 3  # where its block table starts in `tables`

# The entries of `shape`.
SHAPE_QUERY_HEADS = 0
SHAPE_KV_HEADS = 1
SHAPE_HEAD_DIM = 2
SHAPE_HAS_QK_NORM = 3
