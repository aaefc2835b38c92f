"""Giving each probe what it needs to reach a replica: a client, a budget, a dialect and a lock."""

import asyncio
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

from cachewall.dialects.table import PATHS
from cachewall.probes.budget import Budget, Purpose, account_name, daily_tokens, share_of
from cachewall.probes.client import ProbeClient
from cachewall.probes.foreign_canaries import report_foreign_canaries
from cachewall.probes.proof_planner import ProofPlanner
from cachewall.probes.proof_probe import proof_tokens
from cachewall.proxy.gateway import Gateway
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route

PROBED_DIALECTS = ("chat", "messages", "responses", "completions", "embeddings", "moderations", "rerank")  # best first


class ProbeClientFactory:
    """Makes probe clients that spend from the right budget, and keeps probes on one engine out of each other's way."""

    def __init__(self, gateway: Gateway, planner: ProofPlanner) -> None:
        self._gateway = gateway
        self._planner = planner
        self._engine_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by URL

    def create(
        self, route: Route, replica: Replica, path: str, purpose: Purpose, *, report_canaries: bool = False
    ) -> ProbeClient:
        """Make a client for one path of a replica.

        With `report_canaries`, the client itself reports a foreign canary in a reply. The canary and boundary probes
        judge their own replies.
        """
        on_foreign = None
        if report_canaries:
            on_foreign = partial(report_foreign_canaries, self._gateway, route, replica)
        engines = self._gateway.isolation.engines
        return ProbeClient(
            client=self._gateway.upstream_client,
            keyring=self._gateway.snapshot.keyring,
            route=route,
            replica=replica,
            dialect=PATHS[path],
            budget=self.budget(route, purpose),
            on_foreign=on_foreign,
            counting=engines.counting_endpoints(route, [replica]),
            router=engines.capacity(route, replica).router,
        )

    def budget(self, route: Route, purpose: Purpose) -> Budget:
        """Return what a probe for this purpose may spend on the route's account.

        Proofs spend first: every other background probe leaves what the account's due proofs will take.
        """
        reserved_tokens = 0
        if purpose not in ("proof", "asked"):
            for account_route in self._routes_on_same_account(route):
                due_targets = self._planner.due(account_route)
                reserved_tokens += sum(proof_tokens(account_route.kind, target.mechanism) for target in due_targets)
        return Budget(
            probe_results=self._gateway.probe_results,
            writer=self._gateway.state.writer,
            account=account_name(route),
            daily_tokens=daily_tokens(self._gateway.snapshot.settings, route.upstream_name),
            purpose=purpose,
            share=share_of(route, purpose),
            reserved_for_proofs=reserved_tokens,
        )

    def engine_lock(self, route: Route, replica: Replica) -> AbstractAsyncContextManager[object]:
        """Return a lock to hold while probing an engine, where one probe would slow another or evict its prompt."""
        if route.kind.self_hosted:
            return self._engine_locks[replica.endpoint.url]
        return nullcontext()

    def dialects(self, route: Route, replica: Replica) -> list[str]:
        """Return the dialects to try for any probe but a proof, best first. No tenant's request changes the order."""
        statuses = self._gateway.isolation.statuses

        def was_refused(dialect_name: str) -> bool:
            for mechanism in ("salt", "marker"):
                proof = statuses.proof(route, replica, dialect_name, mechanism, "plain")
                if proof is not None and proof.verdict == "not served":
                    return True
            return False

        names = [name for name in PROBED_DIALECTS if name in route.kind.dialects]
        return sorted(names, key=was_refused)

    def _routes_on_same_account(self, route: Route) -> list[Route]:
        """Return a route for each upstream model that some tenant may use on this route's account."""
        snapshot = self._gateway.snapshot
        owner_policy = snapshot.config.policies.get(route.owner or "")
        if owner_policy is None:
            candidates = list(snapshot.shared_routes)
        else:
            candidates = [snapshot.route(owner_policy, model) for model in snapshot.models_of(owner_policy)]
        by_key = {}
        for candidate in candidates:
            if account_name(candidate) == account_name(route) and snapshot.users(candidate):
                by_key[candidate.key] = candidate
        return list(by_key.values())
