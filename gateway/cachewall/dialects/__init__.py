"""The wire formats that the gateway speaks: what a request may hold, and how a reply is rebuilt. There is no I/O here.

Each dialect has a `Dialect` (`base.py`), listed in `table.py`. It declares its request's fields with the functions in
`rebuilders.py`, and has a `ReplyBuilder` and a `ReplyEncoder` (`replies.py`) for the way back.
"""
