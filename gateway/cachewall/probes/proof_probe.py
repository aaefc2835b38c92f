"""The proof probe: does a stranger get a cache hit on what an owner has sent?

A proof is ten or more trials (see `proof_trials`), spread over the layouts of one path and shape. It covers only the
layouts in which the owner hit and no stranger did.
"""

import math
from contextlib import nullcontext
from typing import NamedTuple

from cachewall.dialects import forms
from cachewall.probes.budget import OUT_OF_BUDGET, OutOfBudgetError
from cachewall.probes.client import ProbeClient, why_not
from cachewall.probes.proof_trials import (
    SLACK_TOKENS,
    EngineLock,
    NotServedError,
    OwnerMissError,
    StrangerHitError,
    TrialRunner,
)
from cachewall.probes.public_trials import PublicMissError, PublicTrialRunner
from cachewall.probes.specimens import Sizes
from cachewall.providers.kinds import Kind
from cachewall.state.probe_results import Verdict
from cachewall_wire.errors import ApiError

TRIALS = 10

_MIN_TRIALS_PER_LAYOUT = 2  # one streamed, and one not
_MAX_GROWTH = 4  # the factor by which a text may grow, until the owner hits
_MAX_BROKEN_CONNECTIONS = 3
_FIXES = {
    "salt": "upgrade the engine, check `kind`, and look for a proxy that drops the salt; the marker is used meanwhile",
    "marker": "use an engine with a salt, a chat template that starts with the system text, or an account for each "
    "tenant; replies are held meanwhile",
    "public": "use a chat template that starts with the system text; no public prefix is shared meanwhile",
}
_PUBLIC_MISS_FIX = "check that the chat template starts with the system text; no public prefix is shared meanwhile"
_MAX_OWN_TOKENS = 256  # of a text behind a public prefix, which has to fill only one more block of the cache


class ProofResult(NamedTuple):
    """What one run of the proof probe found."""

    verdict: Verdict
    evidence: str
    fix: str = ""
    transient: bool = False  # The run failed for a reason that may soon pass.
    layouts: tuple[str, ...] = ()  # that it proved
    steady_counts: bool | None = None


def transient_failure(evidence: str, fix: str) -> ProofResult:
    """Return the result of a run that settled nothing, and is worth trying again soon."""
    return ProofResult("inconclusive", evidence, fix, transient=True)


def proof_tokens(kind: Kind, mechanism: str = "marker") -> int:
    """Estimate the tokens that one proof takes on this kind of upstream."""
    requests = 2 * (TRIALS + 2) + 4 * kind.warm_sends
    prompt_tokens = _tokens_to_fill(kind.least_cached_tokens) + 100
    if mechanism == "public":
        prompt_tokens += 4 * _own_text_tokens(kind)
    return requests * prompt_tokens


def leak_breaks_proof(mechanism: str, shape: str, layout: str) -> bool:
    """Return whether a stranger's hit in this layout breaks the whole proof, or only leaves the layout uncovered.

    The marker makes no promise for what only the system text covers, nor for where a template puts an image.
    Nor does it for a system text that it is left out of.
    """
    if mechanism == "salt":
        return True
    return layout not in (forms.BEHIND_SYSTEM, forms.DECLARED_SYSTEM) and shape != "media"


async def prove(client: ProbeClient, mechanism: str, shape: str, engine_lock: EngineLock = nullcontext) -> ProofResult:
    """Test the salt, the marker or public prefixes for one shape, on the client's replica and path.

    Each trial runs within `engine_lock()`, so that no other probe evicts what the owner has cached.
    """
    kind = client.route.kind
    long_tokens = _tokens_to_fill(kind.least_cached_tokens)
    runner: TrialRunner
    if mechanism == "public":
        sizes = Sizes(_own_text_tokens(kind), everywhere=True)
        runner = PublicTrialRunner(client, mechanism, shape, engine_lock, sizes, public_tokens=long_tokens)
    else:
        sizes = Sizes(long_tokens, everywhere=mechanism == "marker" and kind.self_hosted)
        runner = TrialRunner(client, mechanism, shape, engine_lock, sizes)
    try:
        if client.budget.left < proof_tokens(kind, mechanism):
            raise OutOfBudgetError
        result = await _ProofRun(runner).run()
    except OutOfBudgetError:
        result = transient_failure(OUT_OF_BUDGET, "raise probe_tokens_per_day")
    except ApiError as error:
        result = transient_failure(why_not(error), "check the replica, its URL and its key")
    return result._replace(steady_counts=runner.steady_counts)


def _tokens_to_fill(cached_tokens: int) -> int:
    """Return a length of text that is sure to fill so many tokens of a cache."""
    return cached_tokens * 9 // 8 + 24


def _own_text_tokens(kind: Kind) -> int:
    return _tokens_to_fill(min(kind.least_cached_tokens, _MAX_OWN_TOKENS))


class _ProofRun:
    """Spreads the trials of one proof over the layouts, and draws the verdict."""

    def __init__(self, runner: TrialRunner) -> None:
        self._runner = runner
        self._kind = runner.client.route.kind
        self._layouts = runner.layouts
        self._passed_trials: dict[str, int] = {}  # by layout
        self._left_out: dict[str, str] = {}  # by layout: why the proof does not cover it
        self._broken_connections = 0

    async def run(self) -> ProofResult:
        """Run the trials. Raises `ApiError` or `OutOfBudgetError` if they cannot be finished."""
        try:
            await self._try_every_layout()
            if self._texts_may_not_fill_a_block():
                self._resize_texts(_tokens_to_fill(self._runner.block_tokens))
                await self._try_every_layout()
        except StrangerHitError as leak:
            return ProofResult("broken", str(leak), _FIXES[self._runner.mechanism])
        except NotServedError as refusal:
            return ProofResult("not served", str(refusal))
        except PublicMissError as miss:
            return ProofResult("inconclusive", str(miss), _PUBLIC_MISS_FIX)
        except OwnerMissError as miss:
            fix = self._kind.cache_report or "check that the upstream caches prompts and reports it"
            return ProofResult("inconclusive", str(miss), fix)

        evidence = f"the owner hit {self._total_passed()} times, and a stranger never"
        consequence = "held"
        if self._runner.mechanism == "public":
            evidence += " beyond the public part"
            consequence = "not shared"
        for layout, reason in self._left_out.items():
            evidence += f"; {consequence} in the layout `{layout}`, where {reason}"
        return ProofResult("proven", evidence, layouts=tuple(self._passed_trials))

    def _total_passed(self) -> int:
        return sum(self._passed_trials.values())

    def _texts_may_not_fill_a_block(self) -> bool:
        """Return whether the trials must be repeated with longer texts.

        A stranger can hit a text only if it fills a block of the cache, which may be larger than the kind's.
        """
        sizes = self._runner.sizes
        block_is_unknown = self._kind.self_hosted or self._runner.mechanism == "public"
        return sizes.everywhere and block_is_unknown and self._runner.block_tokens + SLACK_TOKENS > sizes.tokens

    async def _try_every_layout(self) -> None:
        """Run at least `TRIALS` trials, from nothing. A layout that fails is left out, unless that ends the proof."""
        self._passed_trials = {}
        self._left_out = {}
        failures: list[Exception] = []
        for index, layout in enumerate(self._layouts):
            layouts_left = len(self._layouts) - index
            even_share = math.ceil((TRIALS - self._total_passed()) / layouts_left)
            try:
                await self._try_layout(layout, max(_MIN_TRIALS_PER_LAYOUT, even_share))
            except (StrangerHitError, OwnerMissError, NotServedError) as failure:
                if self._ends_the_proof(failure, layout):
                    raise
                failures.append(failure)
                self._passed_trials.pop(layout, None)
                self._left_out[layout] = str(failure)
        if not self._passed_trials:
            raise failures[0]
        missing_trials = TRIALS - self._total_passed()
        if missing_trials > 0:
            first_passed_layout = next(iter(self._passed_trials))
            await self._try_layout(first_passed_layout, missing_trials)

    def _ends_the_proof(self, failure: Exception, layout: str) -> bool:
        """Return whether a layout's failure is the whole proof's. Only the simplest layout has to be testable."""
        if isinstance(failure, StrangerHitError):
            return leak_breaks_proof(self._runner.mechanism, self._runner.shape, layout)
        return layout == self._layouts[0]

    async def _try_layout(self, layout: str, trials: int) -> None:
        """Run so many more trials of one layout, streamed and not in turn.

        It starts again with longer text if the owner does not hit, and with fresh text if a connection breaks.
        """
        passed = self._passed_trials.get(layout, 0)
        goal = passed + trials
        while passed < goal:
            try:
                warmed = await self._runner.warm(layout)
                while passed < goal:
                    await self._runner.run_trial(warmed, stream=passed % 2 == 0)
                    passed += 1
                    self._passed_trials[layout] = passed
            except PublicMissError:
                self._lengthen_public_text(layout)
            except OwnerMissError:
                self._lengthen_texts()
            except ApiError as error:
                self._broken_connections += 1
                is_broken_connection = type(error) is ApiError  # What the upstream itself answered has a subclass.
                if not is_broken_connection or self._broken_connections > _MAX_BROKEN_CONNECTIONS:
                    raise

    def _lengthen_texts(self) -> None:
        """Make the next requests likelier to be cached. Raises `OwnerMissError` once they are as long as may be."""
        sizes = self._runner.sizes
        only_that_part_is_long = not sizes.everywhere and not self._kind.self_hosted
        if self._runner.shape in ("tools", "schema") and only_that_part_is_long:
            self._runner.sizes = sizes._replace(everywhere=True)  # The provider may leave that part out of its prompt.
        elif sizes.tokens < _MAX_GROWTH * _tokens_to_fill(self._kind.least_cached_tokens):
            self._resize_texts(2 * sizes.tokens)
        else:
            raise OwnerMissError

    def _lengthen_public_text(self, layout: str) -> None:
        """Double the public part, or raise `PublicMissError`. What sufficed in the first layout does in the others."""
        runner = self._runner
        most_tokens = _MAX_GROWTH * _tokens_to_fill(self._kind.least_cached_tokens)
        if (
            not isinstance(runner, PublicTrialRunner)
            or layout != self._layouts[0]
            or runner.public_tokens >= most_tokens
        ):
            raise PublicMissError
        runner.public_tokens *= 2

    def _resize_texts(self, tokens: int) -> None:
        self._runner.sizes = self._runner.sizes._replace(tokens=tokens)
