"""JSON that may be large, decoded and encoded a piece at a time.

msgspec keeps the interpreter for the whole of a call, which for a document of many megabytes is up to a second. These
modules only find where to cut. msgspec still does all the decoding and encoding, and the results are the same.
"""
