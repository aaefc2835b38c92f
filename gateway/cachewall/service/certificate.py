"""The certificate of the gateway's own ports, which a reload can replace."""

import ssl

from cachewall.config.network import ServerTls
from cachewall.telemetry.logs import fields, log


class Certificate:
    """Gives each new connection the latest certificate. `context` is None if the ports have no TLS."""

    def __init__(self, settings: ServerTls | None) -> None:
        self.context: ssl.SSLContext | None = None
        self._settings = settings
        if settings:
            self.context = self._latest = settings.new_context()
            self.context.sni_callback = self._choose_latest

    def update(self, settings: ServerTls | None) -> None:
        """Take another certificate. If its files have changed again since they were read, the old one stays."""
        if settings is None or settings == self._settings:
            return
        try:
            self._latest = settings.new_context()
        except ValueError as error:
            log.error("the new certificate cannot be used", extra=fields(reason=str(error)))
        else:
            self._settings = settings

    def _choose_latest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._latest
