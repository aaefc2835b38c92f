"""The errors that keep the backend from starting, or stop it."""


class StartupError(Exception):
    """The server cannot start as configured. The message says why and what to change."""


class InvariantError(RuntimeError):
    """The engine's own records are inconsistent. It stops rather than serve from them."""
