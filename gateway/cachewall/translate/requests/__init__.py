"""Reading a request of each dialect into a `Conversation`, and writing one from it.

What is written depends on the request alone, with no clock, counter or random id. A later turn never changes how an
earlier one is written, so each request of a conversation extends the one before it, and hits the cache.
"""
