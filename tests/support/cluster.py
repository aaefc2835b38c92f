"""A real kube-apiserver and etcd on loopback. There is no node, so no pod runs."""

import json
import subprocess
from contextlib import ExitStack, contextmanager

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.servers import eventually, free_port, process, program

HOW = "micromamba install -c conda-forge kubernetes-helm kubernetes-server kubernetes-client etcd"


def run(name, *args, text=None, fails=False):
    done = subprocess.run(
        [program(name, HOW), *map(str, args)], input=text, capture_output=True, text=True, timeout=120
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    assert fails or "PodSecurity" not in done.stderr
    return done.stderr if fails else done.stdout


class Cluster:
    def __init__(self, kubeconfig, namespace="default"):
        self.kubeconfig = kubeconfig
        self._flags = ["--kubeconfig", kubeconfig, "--namespace", namespace]

    def helm(self, *args, **options):
        return run("helm", *args, *self._flags, **options)

    def kubectl(self, *args, **options):
        return run("kubectl", *args, *self._flags, "--cache-dir", self.kubeconfig.parent / "cache", **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def create(self, manifest, *flags, **options):
        return self.kubectl("create", "-f", "-", *flags, text=json.dumps(manifest), **options)

    def restricted(self, namespace):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
        return Cluster(self.kubeconfig, namespace)


@contextmanager
def api_server(folder):
    client, peer, port = (free_port() for _ in range(3))
    key = rsa.generate_private_key(65537, 2048)
    (folder / "sa.key").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (folder / "tokens.csv").write_text("a-token,admin,1,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-peer-urls": f"http://127.0.0.1:{peer}",
        **dict.fromkeys(["listen-client-urls", "advertise-client-urls"], f"http://127.0.0.1:{client}"),
    }
    server = {
        "etcd-servers": f"http://127.0.0.1:{client}",
        "secure-port": port,
        **dict.fromkeys(["bind-address", "advertise-address"], "127.0.0.1"),
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "disable-admission-plugins": "ServiceAccount",  # No controller makes the default ones.
        "service-account-issuer": "https://127.0.0.1",
        **dict.fromkeys(["service-account-key-file", "service-account-signing-key-file"], folder / "sa.key"),
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    kubeconfig = {
        "clusters": [
            {"name": "c", "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "c", "user": {"token": "a-token"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    with ExitStack() as stack:
        for name, flags in (("etcd", etcd), ("kube-apiserver", server)):
            command = [program(name, HOW), *(f"--{flag}={value}" for flag, value in flags.items())]
            stack.callback(stack.enter_context(process(command, folder / f"{name}.log")).kill)
        ready = [program("kubectl", HOW), "--kubeconfig", folder / "kubeconfig", "get", "--raw", "/readyz"]
        eventually(lambda: subprocess.run(ready, capture_output=True).returncode == 0, timeout=120)
        yield Cluster(folder / "kubeconfig")
