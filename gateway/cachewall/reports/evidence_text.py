"""The wording of a tenant's evidence, and the page that shows it. The reader is that tenant, not the operator."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from cachewall.config.policy import Policy
from cachewall.dialects.json_values import Json
from cachewall.state.records import KEEP_TALLIES_DAYS
from cachewall.upstreams.routes import Route

_INCIDENTS_BY_ROLE = {
    ("foreign_canary", "receiver"): "A reply to you held a canary of another partition. The gateway stopped it.",
    ("foreign_canary", "owner"): "Your canary appeared in a reply outside its partition. The gateway stopped it.",
}
_INCIDENTS = {
    "foreign_canary": "A tenant's canary appeared in the reply to one of the gateway's probes.",
    "canary_crossed": "One probe's canary appeared in another's reply. The replica was taken out of service.",
    "broken_salt": "A proof found that the salt did not keep caches apart. Requests then stopped counting on it.",
    "broken_marker": "A proof found that the marker did not keep caches apart. Requests then stopped counting on it.",
    "broken_public": "A proof found that sharing a public prefix shared more. The gateway then stopped sharing it.",
    "boundary": "The replica mishandled a prompt near its limit on length. The gateway lowered that limit.",
    "quarantine": "The operator took the replica out of service.",
    "overruns": "Many held replies began after their deadline, which can show that they missed the cache.",
    "short_prompt_count": "The upstream reported far fewer tokens than one of your prompts had.",
    "fast_first_token": "The upstream answered one of your prompts sooner than it could have read it.",
}
_ALWAYS_NOT_COVERED = (
    "This is the operator's own gateway reporting on itself. It is not signed, and is no outside audit.",
    "Requests that reached a provider or an engine without passing this gateway.",
    "What a provider or the operator logs, keeps or trains on. The walls keep tenants from each other, not from them.",
    "A proof shows that a stranger got no cache hit when it was run. An upstream may change between two proofs.",
    "Other tenants' load can slow your requests, and they can see that the servers are busy.",
    "A canary shows a mixed-up reply only if the reply repeats it. The absence of incidents is no proof.",
    "The walls are shown as they are now. The counts of requests show how each was treated at its time.",
    f"Proofs and requests' treatment more than {KEEP_TALLIES_DAYS} days ago.",
    "Incidents beyond the latest 500 of each kind. An incident traces a canary to at most 50 tenants.",
    "Incidents of a server that is no longer in use and on which no proof ran in the period, unless they name you.",
    "An erasure zeroes the cache of the operator's bundled backend. A provider's cache expires by its own rules.",
)


def describe_incident(kind: str, role: str) -> str:
    """Say what an incident was, without its own text, which is written for the operator."""
    return _INCIDENTS_BY_ROLE.get((kind, role)) or _INCIDENTS.get(kind, "The gateway recorded a fault of the replica.")


def partition_wall(partition: Json, policy: Policy, route: Route) -> Json:
    """Describe the partition on one path. The operator's own description may name a server."""
    verdict = partition["verdict"]
    if verdict == "proven":
        detail = f"per {policy.cache.scope}, proven by the gateway's probes"
    elif verdict == "no cache":
        detail = "the operator's bundled backend caches nothing of these requests; no probe tests that"
    elif verdict == "operator's word":
        detail = "on the operator's word that the account is yours alone"
    else:
        treatment = "replies are held to a fixed schedule" if partition["held"] else "replies are not held"
        finding = "there is none" if verdict == "none" else f"it is {verdict}"
        detail = f"{finding}, and {treatment}; the cache is shared by {route.kind.shared_by}"
    return {"state": partition["state"], "detail": detail}


def public_wall(state: str) -> Json:
    """Describe the use of public prefixes, without their names."""
    if state == "shared":
        detail = "a leading text that the operator declared public shares its cache; nothing after it does"
        return {"state": state, "detail": detail}
    return {"state": state, "detail": "no public prefix is shared for you"}


def not_covered(evidence: Json, *, has_default_policy: bool, has_namesake: bool) -> list[str]:
    """List what the evidence does not show, starting with what is particular to this tenant."""
    requests = evidence["requests"]
    notes = []
    if requests["exposed"]:
        notes.append("Exposed requests were neither proven nor held, so their cache may have been shared.")
    if requests["held"]:
        notes.append(
            "Held requests were not proven. The hold hides other tenants' hits from you, "
            "and yours only from tenants that are held too."
        )
    if requests["batched"]:
        notes.append("Requests in batches are not proven, and the time at which a batch ends is not hidden.")
    if requests["dedicated"]:
        notes.append("That an account is dedicated to you is the operator's word. The gateway cannot test it.")
    if requests["not_recorded"]:
        notes.append("The treatment of some requests was not recorded, or is no longer kept.")
    if any(model["group_size"] > 1 for model in evidence["models"].values()):
        notes.append("You are in a group, whose members share a cache with each other on purpose.")
    if has_default_policy:
        notes.append("You have no policy of your own, so your canary in another's reply would not be traced to you.")
    if has_namesake:
        notes.append("The counts of the first day may include requests from before your name was last added.")
    return [*notes, *_ALWAYS_NOT_COVERED]


def render_evidence(evidence: Json) -> str:
    """Return the evidence as one HTML page, which runs no script and loads nothing."""
    environment = Environment(
        loader=PackageLoader("cachewall.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["minute"] = lambda moment: moment[:16].replace("T", " ")
    environment.filters["grouped"] = "{:,}".format
    return environment.get_template("evidence.html").render(evidence)
