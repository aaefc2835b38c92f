"""`cachewall` with something changed from outside: `python -m tests.stress.altered CHANGE ARGUMENTS...`."""

import sys

from cachewall.cli.main import main
from cachewall.upstreams import replicas
from cachewall.upstreams.connection import Connection
from cachewall_wire import body, connection


def impatient():
    connection.HEAD_TIMEOUT_S = body.BODY_TIMEOUT_S = connection.SEND_TIMEOUT_S = 3


def short_memory():
    """The table of recent conversations, which is bounded, fills before the run's memory is first compared."""
    replicas._MAX_CONVERSATIONS = 2000


def broken_pool():
    """The connection of a cancelled request goes back with its reply still to come, as redis-py's did in 2023."""

    def finish_request(self):
        if self.reply_started and not self.is_drained:
            self.close()
        return self.is_open

    Connection.finish_request = finish_request


if __name__ == "__main__":
    {"impatient": impatient, "short-memory": short_memory, "broken-pool": broken_pool}[sys.argv.pop(1)]()
    main()
