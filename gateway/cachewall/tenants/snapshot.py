"""One loaded configuration, with the routes and keys that derive from it."""

from collections import defaultdict
from functools import cached_property, lru_cache

from cachewall.config.load import Config
from cachewall.config.policy import Policy
from cachewall.config.settings import Settings
from cachewall.tenants.authenticator import Authenticator
from cachewall.upstreams.routes import Route, own_route_for, shared_route_for
from cachewall.walls.keyring import Keyring
from cachewall_wire.errors import ApiError


class ConfigSnapshot:
    """Answers which tenant may use which route. A request keeps the snapshot that it arrived under."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.settings = config.settings
        self.authenticator = Authenticator(config)
        self.keyring = keyring_of(self.settings)
        self._shared_routes_by_model = {model: shared_route_for(self.settings, model) for model in self.settings.models}
        self._tenant_routes: dict[tuple[str, str], Route] = {}  # by tenant and model, made on first use
        self._users_by_route: dict[str, list[Policy]] = {}

    @cached_property
    def shared_routes(self) -> list[Route]:
        """The route of each model on the operator's account."""
        return list(self._shared_routes_by_model.values())

    @cached_property
    def all_routes(self) -> list[Route]:
        """The route of each model on the operator's account, and on each tenant's own."""
        routes = list(self.shared_routes)
        for policy in self.config.policies.values():
            if not policy.credentials:
                continue
            for model in self.models_of(policy):
                route = self.route(policy, model)
                if route.owner:
                    routes.append(route)
        return routes

    def prepare(self, previous: "ConfigSnapshot") -> None:
        """Work out ahead what takes a pass over all tenants, so that the event loop does not have to. This blocks.

        The routes of tenants' own accounts are taken over from `previous` where nothing behind them has changed.
        """
        unchanged_models = {
            model
            for model, route in self._shared_routes_by_model.items()
            if route == previous._shared_routes_by_model.get(model)
        }
        for (tenant, model), route in previous._tenant_routes.copy().items():
            if model in unchanged_models and self.config.policies.get(tenant) is previous.config.policies.get(tenant):
                self._tenant_routes[tenant, model] = route
        for route in self.all_routes:
            if not route.owner:
                self.users(route)

    def route(self, policy: Policy, model: str) -> Route:
        """Return the route that a tenant's requests for a model take, or raise `ApiError`."""
        shared_route = self._shared_routes_by_model.get(model)
        if shared_route is None or not policy.allows(model):
            # Another tenant's model gets the same answer as one that does not exist.
            raise ApiError("model_not_found", "There is no such model. GET /v1/models lists yours.", param="model")
        if shared_route.upstream_name not in policy.credentials:
            return shared_route
        key = (policy.tenant, model)
        if key not in self._tenant_routes:
            self._tenant_routes[key] = own_route_for(shared_route, policy)
        return self._tenant_routes[key]

    def fallbacks(self, policy: Policy, route: Route) -> list[Route]:
        """List the routes to try if this one fails.

        They are only of models that the policy allows, and never lead from the tenant's own account onto another's.
        """
        routes = []
        for model in self.settings.models[route.model].fallbacks:
            if not policy.allows(model):
                continue
            fallback = self.route(policy, model)
            if route.owner and not fallback.owner:
                continue
            routes.append(fallback)
        return routes

    def models_of(self, policy: Policy) -> list[str]:
        """List the models that a tenant may call."""
        return [model for model in self.settings.models if policy.allows(model)]

    def names_of(self, route: Route) -> list[str]:
        """List every name under which tenants can ask for the route's upstream model."""
        return [
            model
            for model, shared_route in self._shared_routes_by_model.items()
            if shared_route.upstream_name == route.upstream_name and shared_route.upstream_model == route.upstream_model
        ]

    def users(self, route: Route) -> list[Policy]:
        """List the tenants whose requests for the route's upstream model go through its account."""
        if route.key not in self._users_by_route:
            self._users_by_route[route.key] = self._find_users(route)
        return self._users_by_route[route.key]

    def is_only_observed(self, route: Route) -> bool:
        """Return whether all of a route's tenants are only observed, so that no probe may be sent unasked."""
        return all(policy.is_observed for policy in self.users(route))

    def group_of(self, policy: Policy) -> list[str]:
        """List the members of a tenant's group, itself included. The list is empty if it is in no group."""
        group = _effective_group(policy)
        if group is None:
            return []
        return self._members_by_group.get(group, [])

    def _find_users(self, route: Route) -> list[Policy]:
        if route.owner:
            on_account = [self.config.policies[route.owner]]
        else:
            policies = self.config.policies.values()
            on_account = [policy for policy in policies if route.upstream_name not in policy.credentials]
        models = set(self.names_of(route))
        return [policy for policy in on_account if policy.models is None or not models.isdisjoint(policy.models)]

    @cached_property
    def _members_by_group(self) -> dict[str, list[str]]:
        members = defaultdict(list)
        for tenant, policy in self.config.policies.items():
            group = _effective_group(policy)
            if group is not None:
                members[group].append(tenant)
        return {group: sorted(tenants) for group, tenants in members.items()}


def keyring_of(settings: Settings) -> Keyring:
    """Return the keyring of the settings' secrets."""
    return _keyring_for(settings.secret.value, *(secret.value for secret in settings.previous_secrets))


@lru_cache(maxsize=1)
def _keyring_for(secret: str, *previous_secrets: str) -> Keyring:
    """Return the same keyring after a reload with the same secrets, so that what was derived from it stays cached."""
    return Keyring(secret, *previous_secrets)


def _effective_group(policy: Policy) -> str | None:
    """Return the group that a tenant shares its partition with. One with `partition: none` has no partition."""
    if policy.cache.partition == "none":
        return None
    return policy.cache.group
