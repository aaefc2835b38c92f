"""A real forward proxy and a private certificate authority, on loopback."""

import socket
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import trustme

from tests.support.servers import eventually, free_port, process, program


class Authority:
    """Writes its own certificate, and those that it issues, into a folder."""

    def __init__(self, folder, name="ca"):
        self.ca = trustme.CA()
        self.path = folder / f"{name}.pem"
        self.ca.cert_pem.write_to_path(self.path)

    def issue(self, name, host="127.0.0.1"):
        """The `cert` and `key` settings of a new certificate."""
        certificate = self.ca.issue_cert(host)
        cert, key = self.path.with_name(f"{name}.crt"), self.path.with_name(f"{name}.key")
        certificate.private_key_pem.write_to_path(key)
        certificate.cert_chain_pems[0].write_to_path(cert)
        return {"cert": str(cert), "key": str(key)}


@contextmanager
def tinyproxy(folder, *settings):
    """It has a `port`, and `requests()` lists the request lines that it has had."""
    binary = program("tinyproxy", "install the package tinyproxy-bin")
    port, log = free_port(), folder / "tinyproxy.log"
    lines = [f"Port {port}", "Listen 127.0.0.1", "Allow 127.0.0.1", "Timeout 60", "LogLevel Connect", *settings]
    (folder / "tinyproxy.conf").write_text("\n".join([*lines, f'LogFile "{log}"', ""]))

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    def requests():
        return [line.partition("): ")[2] for line in log.read_text().splitlines() if "Request (file" in line]

    with process([binary, "-d", "-c", folder / "tinyproxy.conf"], folder / "tinyproxy.out"):
        eventually(is_listening)
        yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}", requests=requests)
