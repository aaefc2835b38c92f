"""Telling a process's own troubles from a peer's faults."""

import errno

import pytest

from cachewall_wire import own_troubles
from cachewall_wire.own_troubles import log_own_trouble, own_trouble


def os_error(number):
    return OSError(number, "some text")


@pytest.mark.parametrize("name", ["EMFILE", "ENFILE", "ENOMEM", "ENOBUFS", "EADDRNOTAVAIL"])
def test_a_shortage_is_found_behind_a_librarys_error(name):
    wrapper = RuntimeError()
    wrapper.__context__ = ExceptionGroup("", [os_error(getattr(errno, name))])
    assert own_trouble(wrapper).startswith("out of ")


def test_a_peers_fault_is_not_ours():
    circular = TimeoutError()
    circular.__cause__ = circular
    no_ipv6_and_refused = ExceptionGroup("", [os_error(errno.EADDRNOTAVAIL), os_error(errno.ECONNREFUSED)])
    assert [own_trouble(error) for error in (os_error(errno.ECONNRESET), circular, no_ipv6_and_refused)] == [None] * 3


def test_each_trouble_is_logged_once_in_a_while(caplog, monkeypatch):
    monkeypatch.setattr(own_troubles, "_logged_at", {})
    for effect in ("one", "one", "two"):
        log_own_trouble("out of memory", effect)
    assert caplog.messages == ["this process is out of memory: one", "this process is out of memory: two"]
