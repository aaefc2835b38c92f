"""Translating between Chat Completions, Responses and Messages. There is no I/O here.

A request is read into a `Conversation`, and written from that in the upstream's dialect (`requests/`). A reply is read
into parts, which are put in order and written in the client's dialect (`replies/`). So each dialect has two readers and
two writers, and none knows of another dialect. `translation.py` is the way in.
"""
