"""Recording which forms of request are in use: on each route, for the probes, and by each tenant, for its status."""

import time
from typing import NamedTuple

from cachewall.dialects.forms import Form
from cachewall.state.mirror import MirroredCollection
from cachewall.state.probe_results import ProbeResults, key_of
from cachewall.upstreams.routes import Route

TENANT_USE_S = 30 * 3600  # how long a form counts towards a tenant's status

_STORE_EVERY_S = 6 * 3600  # between writes of the same record
_SKIP_REPEATS_S = 30  # how long a form that was just noted is not even looked up
_TENANT_KEY_PARTS = 6
_PUBLIC = "public "


class UsedForm(NamedTuple):
    """A form of request, and the path that it was sent on."""

    path: str
    form: Form


class FormsInUse:
    """Notes the form of each request, and says which forms have been used lately."""

    def __init__(self, probe_results: ProbeResults) -> None:
        self._probe_results = probe_results
        self._just_noted: set[tuple[str, str, str, Form]] = set()
        self._just_noted_expires = 0.0
        # When each form was last used, indexed from the stored records.
        self._by_tenant_and_model: dict[tuple[str, str], dict[UsedForm, float]] = {}
        self._by_model: dict[str, dict[UsedForm, float]] = {}
        self._index_generation = -1

    def note(self, tenant: str, route: Route, path: str, form: Form) -> None:
        """Record that a tenant has sent a request of this form. It runs for every request, and seldom writes."""
        now = time.time()
        if now > self._just_noted_expires:
            self._just_noted.clear()
            self._just_noted_expires = now + _SKIP_REPEATS_S
        use = (tenant, route.model, path, form)
        if use in self._just_noted:
            return
        self._just_noted.add(use)

        for shape in form.shapes:
            _refresh_record(self._probe_results.in_use, key_of(route.key, path, shape), now)
        tenant_key = key_of(tenant, route.model, path, " ".join(form.shapes), form.layout, form.uncovered)
        _refresh_record(self._probe_results.forms_in_use, tenant_key, now)

    def note_public(self, route: Route, path: str, form: Form) -> None:
        """Record that a request of this form starts with a public prefix, and may share it once that is proven."""
        now = time.time()
        for shape in form.shapes:
            _refresh_record(self._probe_results.in_use, key_of(route.key, path, _PUBLIC + shape), now)

    def is_used(self, route: Route, path: str, shape: str, *, public: bool = False) -> bool:
        """Return whether any tenant has lately sent this shape on this path of a route, or so with a public prefix."""
        return key_of(route.key, path, _PUBLIC + shape if public else shape) in self._probe_results.in_use

    def used_route_keys(self) -> set[str]:
        """Return the keys of the routes on which any tenant has lately sent anything."""
        return {key.rsplit("\t", 2)[0] for key in self._probe_results.in_use}

    def of_tenant(self, tenant: str, model: str) -> tuple[UsedForm, ...]:
        """Return the forms that one tenant has lately sent to a model."""
        self._update_index()
        return _recent_forms(self._by_tenant_and_model.get((tenant, model), {}))

    def of_model(self, model: str) -> tuple[UsedForm, ...]:
        """Return the forms that any tenant has lately sent to a model."""
        self._update_index()
        return _recent_forms(self._by_model.get(model, {}))

    def _update_index(self) -> None:
        records = self._probe_results.forms_in_use
        if self._index_generation == records.generation:
            return
        self._index_generation = records.generation
        self._by_tenant_and_model = {}
        self._by_model = {}
        for key, used_at in sorted(records.items()):
            parts = key.split("\t")
            if len(parts) != _TENANT_KEY_PARTS:
                continue
            tenant, model, path, shapes, layout, uncovered = parts
            used = UsedForm(path, Form(tuple(shapes.split()), layout, uncovered))
            tenant_forms = self._by_tenant_and_model.setdefault((tenant, model), {})
            tenant_forms[used] = used_at
            model_forms = self._by_model.setdefault(model, {})
            model_forms[used] = max(used_at, model_forms.get(used, 0))


def _refresh_record(records: MirroredCollection[float], key: str, now: float) -> None:
    if now - records.get(key, 0) > _STORE_EVERY_S:
        records.put(key, now)


def _recent_forms(last_used: dict[UsedForm, float]) -> tuple[UsedForm, ...]:
    oldest = time.time() - TENANT_USE_S
    return tuple(used for used, used_at in last_used.items() if used_at > oldest)
