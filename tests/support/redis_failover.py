"""Real Redis servers with TLS and passwords that fail over: under a sentinel, and in a cluster."""

from contextlib import ExitStack

import trustme
from redis import Redis, ResponseError
from redis.backoff import ConstantBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tests.support.redis import RedisServer
from tests.support.servers import eventually, free_port

GATEWAY_USER = "gateway:p%40ss-word"
SLOT = key_slot(b"{0}")
FAILOVER_TIMEOUT_S = 120

_OWN_PASSWORD = "of-the-servers"
_DATA_OPTIONS = [
    *("--masterauth", _OWN_PASSWORD, "--repl-diskless-sync-delay", 0),
    *("--user", "gateway", "on", ">p@ss-word", "~cachewall:*", "+@all", "-@dangerous"),
]


class _TlsServer(RedisServer):
    """Keeps its test's connection, since a handshake is slow. A sentinel closes that when it promotes the server."""

    def __init__(self, folder, *options, config, tls_query):
        super().__init__(folder, *options, port_option="--tls-port", config=config)
        self.url = f"rediss://:{_OWN_PASSWORD}@127.0.0.1:{self.port}?{tls_query}"
        self._client = Redis.from_url(self.url, retry=Retry(ConstantBackoff(0.1), 10), socket_timeout=60)

    def __exit__(self, *_):
        self._client.close()
        self.kill()

    def call(self, *command):
        return self._client.execute_command(*command)

    def keys_in(self, database):
        if database:
            pipeline = self._client.pipeline(transaction=False)
            return pipeline.select(database).keys().select(0).execute()[1]
        return self._client.keys()


class _Replicated(ExitStack):
    """A `primary` that has the gateway's keys, and its `replica`. No failover begins until a test brings it about."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        self.tls_query = f"ssl_ca_certs={folder / 'ca.pem'}"

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._start_servers()
            on_failure.pop_all()
        return self

    def stop_replication(self):
        """Leave the replica behind, so that a failover loses all writes from here on."""
        self.primary.call("SET", "{0}last", 1)
        offset = self.primary.call("INFO", "replication")["master_repl_offset"]
        eventually(lambda: self.replica.call("INFO", "replication")["slave_repl_offset"] >= offset)
        self.replica.call("CONFIG", "SET", "masterauth", "wrong")
        self.primary.call("CLIENT", "KILL", "TYPE", "replica")

    def replica_keys(self):
        """The names of the replica's keys, as one text."""
        return str(self.replica.keys_in(self.database))

    def _is_promoted(self):
        return self.replica.call("INFO", "replication")["role"] == "master"

    def _start(self, name, *options, config=None):
        folder = self._folder / name
        folder.mkdir()
        pem = self._folder / "server.pem"
        tls = ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file", self._folder / "ca.pem"]
        tls += ["--tls-auth-clients", "no", "--tls-replication", "yes", "--requirepass", _OWN_PASSWORD]
        return self.enter_context(_TlsServer(folder, *tls, *options, config=config, tls_query=self.tls_query))

    def _wait_for_replica(self):
        eventually(lambda: self.replica.call("INFO", "replication").get("master_link_status") == "up", 60)


class SentinelRedis(_Replicated):
    database = 2

    def _start_servers(self):
        self.primary = self._start("primary", *_DATA_OPTIONS)
        self.replica = self._start("replica", *_DATA_OPTIONS, "--replicaof", "127.0.0.1", self.primary.port)
        self._wait_for_replica()
        config = f"""
            sentinel monitor main 127.0.0.1 {self.primary.port} 1
            sentinel auth-pass main {_OWN_PASSWORD}
            sentinel down-after-milliseconds main 600000
        """
        self.sentinel = self._start("sentinel", "--sentinel", config=config)
        eventually(lambda: any(b"ok" in _values(each) for each in self.sentinel.call("SENTINEL", "REPLICAS", "main")))
        hosts = f"127.0.0.1:1,127.0.0.1:{self.sentinel.port}"  # The first is down.
        self.url = f"rediss+sentinel://{GATEWAY_USER}@{hosts}/main/2?sentinel_password={_OWN_PASSWORD}&{self.tls_query}"
        self.url_after_failover = self.url

    def kill_primary(self):
        self.primary.kill()
        self.sentinel.call("SENTINEL", "SET", "main", "down-after-milliseconds", 3000)
        try:
            eventually(self._is_promoted)
        except AssertionError:  # On a slow machine, the replica has by now been cut off for too long to be chosen.
            self.sentinel.call("SENTINEL", "SET", "main", "down-after-milliseconds", 600000)
            self.replace_primary()

    def replace_primary(self):
        """Have the replica promoted, even if the primary still takes writes."""
        eventually(lambda: self._is_promoted() or self._starts_failover(), FAILOVER_TIMEOUT_S)
        eventually(self._is_promoted, FAILOVER_TIMEOUT_S)

    def _starts_failover(self):
        try:
            self.sentinel.call("SENTINEL", "FAILOVER", "main")
        except ResponseError:  # One is under way, or the sentinel has not heard from the replica lately.
            return False
        return True


class ClusterRedis(_Replicated):
    database = 0

    def _start_servers(self):
        bus_ports = {}
        for name in ("primary", "second", "third", "replica"):
            bus_port = free_port()
            options = ["--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-port", bus_port]
            options += ["--cluster-replica-validity-factor", 0, "--repl-ping-replica-period", 1]
            bus_ports[self._start(name, *_DATA_OPTIONS, *options)] = bus_port
        self.nodes = list(bus_ports)
        self.primary, self.second, third, self.replica = self.nodes
        for epoch, (node, first, last) in enumerate([(self.second, 0, 0), (third, 1, 1), (self.primary, 2, 16383)], 1):
            node.call("CLUSTER", "SET-CONFIG-EPOCH", epoch)
            node.call("CLUSTER", "ADDSLOTSRANGE", first, last)
        for position, node in enumerate(self.nodes):
            for other in self.nodes[:position]:
                node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus_ports[other])
        self._wait_for_all(b"cluster_state:ok", "INFO")
        self.replica.call("CLUSTER", "REPLICATE", self.primary.call("CLUSTER", "MYID"))
        self._wait_for_replica()
        self._wait_for_all(b"slave", "NODES")
        self.url = f"rediss+cluster://{GATEWAY_USER}@127.0.0.1:{self.primary.port}?{self.tls_query}"
        self.url_after_failover = self.url.replace(f":{self.primary.port}?", f":{self.second.port}?")
        eventually(lambda: any(len(shard) == 4 for shard in self.primary.call("CLUSTER", "SLOTS")), 60)

    def kill_primary(self):
        self.primary.kill()
        self._set_node_timeout(1000)
        eventually(self._is_promoted, FAILOVER_TIMEOUT_S)
        self._set_node_timeout(15000)

    def _set_node_timeout(self, milliseconds):
        for node in self.nodes[1:]:
            node.call("CONFIG", "SET", "cluster-node-timeout", milliseconds)

    def _wait_for_all(self, text, subcommand):
        eventually(lambda: all(text in node.call("CLUSTER", subcommand) for node in self.nodes), 60)


def _values(reply):
    return reply.values() if isinstance(reply, dict) else reply
