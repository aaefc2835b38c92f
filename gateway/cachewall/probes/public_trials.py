"""The trials of a proof of public prefixes: a stranger must hit the public part, and nothing beyond it.

The prefix is made up, so the proof holds for whatever the operator declares, and a changed file needs no new one.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from cachewall.calls.outbound import Walls
from cachewall.calls.public_part import PublicPart
from cachewall.dialects import forms
from cachewall.dialects.json_values import Json
from cachewall.dialects.public.declared import PublicPrefix
from cachewall.probes.client import ProbeClient
from cachewall.probes.prompts import prose
from cachewall.probes.proof_trials import EXTRA_SENDS, OwnedRequest, OwnerMissError, TrialRunner, WarmedRequest
from cachewall.probes.specimens import Specimen, public_request_for, public_tools_for
from cachewall.walls.partition import Partition


class PublicMissError(OwnerMissError):
    """No stranger hit the public part, so there is nothing to share."""

    reason = "a stranger did not hit the public part"


@dataclass
class PublicTrialRunner(TrialRunner):
    """Runs trials in which every request starts with a public prefix. What a fresh prompt gets then includes that."""

    public_tokens: int = 0
    _public: PublicPart | None = None  # of the latest owner

    @property
    def layouts(self) -> tuple[str, ...]:
        return public_layouts(self.client, self.shape)

    async def _warm_specimen(self, specimen: Specimen) -> WarmedRequest:
        """Have strangers send a new prefix, each with text of its own, until one hits it. That one is the owner."""
        self._public = new_public_part(self.client, specimen, self.public_tokens)
        first = await self._send_fresh(specimen)
        for _ in range(self.client.route.kind.warm_sends + EXTRA_SENDS):
            owner = await self._send_fresh(specimen)
            if first.is_hit(owner.baseline_tokens) and owner.baseline_tokens >= self.public_tokens // 2:
                return owner
        raise PublicMissError

    def _fresh_body(self, specimen: Specimen) -> Json:
        return public_request_for(self.client, specimen, self.sizes, self._public_part().prefix)

    def _is_owners_hit(self, warmed: WarmedRequest, cached_tokens: int) -> bool:
        return warmed.is_hit(cached_tokens) and cached_tokens - warmed.baseline_tokens >= self.sizes.tokens // 2

    def _walls(self, request: OwnedRequest, partition: Partition) -> Walls:
        public = self._public_part()
        walls = super()._walls(request, partition)
        return replace(walls, salt=True, marker=public.needs_marker(self.client.route), public=public)

    def _public_part(self) -> PublicPart:
        if self._public is None:
            raise RuntimeError("no public prefix has been made yet")
        return self._public


def public_layouts(client: ProbeClient, shape: str) -> tuple[str, ...]:
    """Return the layouts that a proof of public prefixes tries."""
    rendering = client.route.rendering
    may_print_tools_late = not rendering.keeps_order and not rendering.drops_turns
    if shape == "tools" and may_print_tools_late:
        return (*forms.LAYOUTS_WITH_SYSTEM, forms.DECLARED_SYSTEM)
    return forms.LAYOUTS_WITH_SYSTEM


def new_public_part(client: ProbeClient, specimen: Specimen, tokens: int) -> PublicPart:
    """Return a public prefix that nobody has sent before."""
    tools = public_tools_for(client) if specimen.shape == "tools" else []
    prefix = PublicPrefix.of("probe", prose(tokens), tools)
    return PublicPart(prefix, marks_only_turns=specimen.layout == forms.DECLARED_SYSTEM)
