"""The records that describe the work to the CPU kernels. They give buffers and weights by address.

A step is a list of operations. Each is a native function, which is called once for each part that its work is split
into, as `function(operation, step, part, parts)`. Buffers have a row for each token, end to end.
"""

import numpy as np

CACHE_LINE_BYTES = 64
LANES = 16  # the floats in a vector
GROUP_WORDS = 17  # A group of 32 rounded inputs takes 16 words of two 16-bit integers, and one for its scale.

OPERATION = np.dtype(
    [
        ("function", np.int64),
        ("source", np.int64),
        ("target", np.int64),
        ("weight", np.int64),  # For `write_kv`, the two norms of heads, or 0.
        ("in_width", np.int64),
        ("out_width", np.int64),
        ("accumulate", np.int64),  # 1 to add to the target
        ("rounded", np.int64),  # where the target's rows also go as integers, for a quantized weight; or 0
        ("eps", np.float64),
        ("gelu", np.int64),
        ("scale", np.float64),  # of embeddings, or of queries
        ("bits", np.int64),  # of the embeddings
        # The others are for attention.
        ("pool", np.int64),  # one layer of the KV store. A slot has one token's keys and then its values.
        ("bias", np.int64),
        ("rotations", np.int64),  # for each token, its cosines and then its sines
        ("scratch", np.int64),
        ("heads", np.int64),
        ("kv_heads", np.int64),
        ("head_dim", np.int64),
        ("window", np.int64),  # These two are 0 for none.
        ("cap", np.float64),
    ]
)

STEP = np.dtype(
    [
        ("rows", np.int64),
        ("span_count", np.int64),
        ("spans", np.int64),
        ("tables", np.int64),  # the pages of all the spans' block tables, end to end
        ("tokens", np.int64),
    ]
)

SPAN = np.dtype(
    [
        ("start", np.int64),  # the first position that it writes
        ("end", np.int64),
        ("first_row", np.int64),
        ("first_page", np.int64),  # where its block table starts in `tables`
        ("is_long", np.int64),  # 1 if it is rotated by the frequencies of a long sequence
    ]
)
