"""One configuration and what derives from it. A request keeps the one that it arrived under."""

from collections import defaultdict
from functools import cached_property, lru_cache

from cachewall.auth.authenticator import Authenticator
from cachewall.config.load import Config
from cachewall.config.policy import Policy
from cachewall.upstreams.routes import Route, route_for
from cachewall.walls.keyring import Keyring
from cachewall_wire.errors import ApiError

_keyring = lru_cache(maxsize=1)(Keyring)  # The same one after a reload, so that what was derived stays cached.


class Rules:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.settings = config.settings
        self.authenticator = Authenticator(config)
        self.keyring = _keyring(*(secret.value for secret in (self.settings.secret, *self.settings.previous_secrets)))
        self._shared = {model: route_for(self.settings, None, model) for model in self.settings.models}
        self._own: dict[tuple[str, str], Route] = {}
        self._users: dict[str, list[Policy]] = {}

    @cached_property
    def shared_routes(self) -> list[Route]:
        return list(self._shared.values())

    @cached_property
    def all_routes(self) -> list[Route]:
        """Each model on the operator's account, and on each tenant's own."""
        own = [
            self.route(policy, model)
            for policy in self.config.policies.values()
            if policy.credentials
            for model in self.models_of(policy)
        ]
        return [*self.shared_routes, *(route for route in own if route.owner)]

    def group_of(self, policy: Policy) -> list[str]:
        """The members of the tenant's group, itself included. Empty if it is in no group."""
        return self._groups.get(policy.cache.group or "", []) if policy.cache.partition != "none" else []

    @cached_property
    def _groups(self) -> dict[str, list[str]]:
        members = defaultdict(list)
        for tenant, policy in sorted(self.config.policies.items()):
            if policy.cache.group and policy.cache.partition != "none":
                members[policy.cache.group].append(tenant)
        return dict(members)

    def users(self, route: Route) -> list[Policy]:
        """The tenants whose requests for the route's upstream model go through its account."""
        if route.key not in self._users:
            names = self.names_of(route)
            policies = [self.config.policies[route.owner]] if route.owner else self.config.policies.values()
            self._users[route.key] = [
                policy
                for policy in policies
                if any(map(policy.allows, names)) and (route.owner or route.upstream_name not in policy.credentials)
            ]
        return self._users[route.key]

    def names_of(self, route: Route) -> list[str]:
        """All that tenants may call the route's upstream model."""
        return [
            name
            for name, shared in self._shared.items()
            if (shared.upstream_name, shared.upstream_model) == (route.upstream_name, route.upstream_model)
        ]

    def models_of(self, policy: Policy) -> list[str]:
        return [name for name in self.settings.models if policy.allows(name)]

    def route(self, policy: Policy, model: str) -> Route:
        shared = self._shared.get(model)
        if shared is None or not policy.allows(model):
            # The same answer for another tenant's model as for one that does not exist.
            raise ApiError("model_not_found", "There is no such model. GET /v1/models lists yours.", param="model")
        if shared.upstream_name not in policy.credentials:
            return shared
        if (policy.tenant, model) not in self._own:
            self._own[policy.tenant, model] = route_for(self.settings, policy, model)
        return self._own[policy.tenant, model]

    def fallbacks(self, policy: Policy, route: Route) -> list[Route]:
        """Only models that the policy allows, and never from the tenant's own account onto another's."""
        others = [
            self.route(policy, name) for name in self.settings.models[route.model].fallbacks if policy.allows(name)
        ]
        return [other for other in others if other.owner or not route.owner]
