"""Which forms of request are in use: on each route, for the probes, and by each tenant, for its status."""

import time
from typing import NamedTuple

from cachewall.dialects.forms import Form
from cachewall.state.facts import Facts, key_of
from cachewall.upstreams.routes import Route

TENANT_USE_S = 30 * 3600  # how long a form counts towards a tenant's status

_NOTE_EVERY_S = 6 * 3600
_LOOK_AGAIN_S = 30


class UsedForm(NamedTuple):
    path: str
    form: Form


class Use:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._seen: set[tuple[str, str, str, Form]] = set()
        self._seen_until = 0.0
        self._by_tenant: dict[tuple[str, str], dict[UsedForm, float]] = {}
        self._by_model: dict[str, dict[UsedForm, float]] = {}
        self._generation = -1

    def note(self, tenant: str, route: Route, path: str, form: Form) -> None:
        now = time.time()
        if now > self._seen_until:
            self._seen.clear()
            self._seen_until = now + _LOOK_AGAIN_S
        if (tenant, route.model, path, form) in self._seen:
            return
        self._seen.add((tenant, route.model, path, form))
        own_key = key_of(tenant, route.model, path, " ".join(form.shapes), form.layout, form.uncovered)
        entries = [(self._facts.in_use, key_of(route.key, path, shape)) for shape in form.shapes]
        for collection, key in (*entries, (self._facts.forms_in_use, own_key)):
            if now - collection.get(key, 0) > _NOTE_EVERY_S:
                collection.put(key, now)

    def since(self, route: Route, path: str, shape: str) -> float | None:
        """When a shape's use on a route was last noted, if it is in use."""
        return self._facts.in_use.get(key_of(route.key, path, shape))

    def of_tenant(self, tenant: str, model: str) -> tuple[UsedForm, ...]:
        self._index()
        return _recent(self._by_tenant.get((tenant, model), {}))

    def of_model(self, model: str) -> tuple[UsedForm, ...]:
        """By any tenant."""
        self._index()
        return _recent(self._by_model.get(model, {}))

    def _index(self) -> None:
        if self._generation == self._facts.forms_in_use.generation:
            return
        self._generation = self._facts.forms_in_use.generation
        self._by_tenant, self._by_model = {}, {}
        for key, at in sorted(self._facts.forms_in_use.items()):
            parts = key.split("\t")
            if len(parts) == 6:
                tenant, model, path, shapes, layout, uncovered = parts
                used = UsedForm(path, Form(tuple(shapes.split()), layout, uncovered))
                self._by_tenant.setdefault((tenant, model), {})[used] = at
                of_model = self._by_model.setdefault(model, {})
                of_model[used] = max(at, of_model.get(used, 0))


def _recent(last_used: dict[UsedForm, float]) -> tuple[UsedForm, ...]:
    oldest = time.time() - TENANT_USE_S
    return tuple(used for used, at in last_used.items() if at > oldest)
