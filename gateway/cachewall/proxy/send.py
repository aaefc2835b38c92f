"""The send stage: trying a model's replicas and then its fallbacks, until one answers."""

import asyncio
from contextlib import nullcontext
from functools import partial
from hashlib import blake2b

from cachewall.calls.additions import AdditionRefusedError
from cachewall.calls.outbound import WalledCall
from cachewall.calls.relay import Ending
from cachewall.proxy.attempt import attempt_on
from cachewall.proxy.door import MAX_TOKENS_HEADER, PromptCount, expected_output_tokens, pass_door
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.heartbeats import Heartbeats
from cachewall.proxy.hold_terms import terms_for
from cachewall.proxy.plan import Plan, make_plan
from cachewall.proxy.reply_writer import ReplyWriter
from cachewall.proxy.request import ValidatedRequest
from cachewall.proxy.retry import Action, ReplicaQueue, Situation, next_action
from cachewall.proxy.stalled_client import UnlessStalled
from cachewall.proxy.translating import TRANSLATED_HEADER
from cachewall.proxy.watching import note_reply
from cachewall.upstreams.queues import Turn
from cachewall.upstreams.replicas import Affinity
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import UnreachableError
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError

_AFFINITY_CHARACTERS = 1024
_NO_REPLICA_LEFT = "No replica is left for this model."


async def send(gateway: Gateway, client: Downstream, request: ValidatedRequest, plan: Plan) -> Ending:
    """Send a planned call and pass its reply on, all but the last bytes, which are returned.

    If the model fails before the client has any output, its fallbacks are tried. If they fail too, the error raised is
    that of the model which was asked for.
    """
    with UntilClientLeaves(client.receive, client.linger), Heartbeats(client, streamed=request.streamed):
        try:
            return await _send_in_turn(gateway, client, request, plan, on_fallback=False)
        except ApiError as error:
            fallbacks = _fallbacks(request, plan)
            action = next_action(error, Situation(client_has_output=client.has_output, fallbacks=len(fallbacks)))
            while action is Action.FALL_BACK:
                try:
                    fallback_plan = await make_plan(gateway, request, fallbacks.pop(0))
                    return await _send_in_turn(gateway, client, request, fallback_plan, on_fallback=True)
                except ApiError as fallback_error:
                    situation = Situation(client.has_output, fallbacks=len(fallbacks), on_fallback=True)
                    action = next_action(fallback_error, situation)
                    if action is Action.GIVE_UP:
                        raise
            request.log.model = plan.call.route.model
            raise


async def _send_in_turn(
    gateway: Gateway, client: Downstream, request: ValidatedRequest, plan: Plan, *, on_fallback: bool
) -> Ending:
    """Wait for the request's turn at the upstream, and send it. After a 429 that others caused, wait for another.

    Each turn has a hold of its own, so no wait counts against a deadline.
    """
    call = plan.call
    turn = gateway.upstream_client.queues.new_turn(
        call.route,
        request.policy.tenant,
        call.estimated_tokens + expected_output_tokens(plan),
        runs_model=call.dialect.runs_model,
        held=plan.held,
    )
    while True:
        try:
            plan = await _begin_turn(gateway, request, plan, turn)
            request.resources.blocks_others = call.route.upstream.concurrency is not None
            may_stall_others = request.streamed and request.resources.blocks_others
            with UnlessStalled(client.reply, turn) if may_stall_others else nullcontext():
                return await _send_with_accepted_fields(gateway, client, request, plan, turn)
        except ApiError:
            if not turn.may_retry or client.has_output:
                raise
            if not on_fallback and _fallbacks(request, plan):  # One of those may answer at once.
                raise
        finally:
            request.resources.blocks_others = False
            turn.end()


async def _begin_turn(gateway: Gateway, request: ValidatedRequest, plan: Plan, turn: Turn) -> Plan:
    """Wait for the turn, and return the plan. It is made anew if a quarantine or a proof has changed meanwhile."""
    if not plan.replicas:
        raise ApiError("upstream_unavailable", _NO_REPLICA_LEFT)
    try:
        await turn.begin(plan.replicas)
    finally:
        request.log.queued_seconds += turn.waited_s
    route = plan.call.route
    if turn.waited_s and gateway.isolation.statuses.of(route, plan.call.dialect) != plan.status:
        return await make_plan(gateway, request, route, plan.left_out)
    return plan


async def _send_with_accepted_fields(
    gateway: Gateway, client: Downstream, request: ValidatedRequest, plan: Plan, turn: Turn
) -> Ending:
    """Send the call. If the upstream refuses a field that the gateway added, plan and send it again without that.

    Each pass leaves out one more of those few fields, and has all the upstream's `retries` and a hold of its own. The
    refusal is held like any error, since a tenant could word one that comes only after the prefill.
    """
    route = plan.call.route
    known_fields = plan.left_out
    while True:
        try:
            ending = await _send_to_model(gateway, client, request, plan, turn)
            break
        except AdditionRefusedError as refusal:
            left_out = plan.left_out | refusal.fields
        plan = await make_plan(gateway, request, route, left_out)
    if plan.left_out != known_fields:
        refused_fields = gateway.upstream_client.refused_fields
        refused_fields.remember(request.policy.tenant, route, plan.call.dialect.name, request.fields, plan.left_out)
    return ending


async def _send_to_model(
    gateway: Gateway, client: Downstream, request: ValidatedRequest, plan: Plan, turn: Turn
) -> Ending:
    """Pass the door, and try the model's replicas. The hold covers all the attempts, and their errors too."""
    if not plan.replicas:
        raise ApiError("upstream_unavailable", _NO_REPLICA_LEFT)
    passed = await pass_door(gateway, request, plan)
    plan = passed.plan
    call = plan.call
    count = passed.prompt
    request.log.model = call.route.model
    client.reply.set_or_clear(MAX_TOKENS_HEADER, str(passed.max_tokens or ""))
    client.reply.set_or_clear("x-cachewall-dropped", call.dropped)
    translated_to = "" if call.dialect is request.dialect else call.dialect.name
    client.reply.set_or_clear(TRANSLATED_HEADER, translated_to)
    client.own_prompt_tokens = count.own_tokens
    client.note_isolation(call.route.key, plan.protection, pays_true_cost=plan.proven and call.walls.show_cache)
    affinity = None
    if len(plan.replicas) > 1:  # Nothing may wait for a turn once the hold's deadline counts.
        affinity = await request.resources.run(partial(_affinity, request, call), is_long=request.is_large)

    writer = _held_writer(gateway, client, request, plan, count) if plan.held else ReplyWriter(client)
    # Cancelling during the hand-off from prefill to decode is what trips SGLang's late writes.
    client.before_cancel = partial(writer.linger, for_first_token=plan.status.disaggregated)
    try:
        ending = await writer.deliver(partial(_try_replicas, gateway, request, plan, count, writer, turn, affinity))
    finally:
        client.before_cancel = None
    client.note_output(writer.output_tokens)
    return ending


async def _try_replicas(
    gateway: Gateway,
    request: ValidatedRequest,
    plan: Plan,
    count: PromptCount,
    writer: ReplyWriter,
    turn: Turn,
    affinity: Affinity | None,
) -> Ending:
    """Attempt the call on one replica after another, for as long as `next_action` says so."""
    replicas = turn.open_among(plan.replicas)
    if affinity:
        replicas = gateway.replica_pool.rank(replicas, affinity)
    queue = ReplicaQueue(replicas, plan.call.route.upstream.retries)

    while True:
        replica = queue.take()
        if affinity:
            gateway.replica_pool.remember(affinity, replica)
        try:
            if replica.name in gateway.probe_results.quarantines:  # since the plan was made
                raise UnreachableError("upstream_unavailable", _NO_REPLICA_LEFT)
            turn.note_attempt(replica)
            sending = gateway.hits.note_sending(plan.watch) if plan.watch else None
            ending = await attempt_on(gateway, request, plan.call, count, replica, writer)
            if sending:
                note_reply(gateway, plan.call, sending, plan.leading_text, request.log.attempts[-1])
            return ending
        except ApiError as error:
            if isinstance(error, UnreachableError) and replica.name not in gateway.probe_results.quarantines:
                replica.mark_unreachable(error)
            turn.note_failure(replica, error)
            queue.note_failure(replica, error)
            action = next_action(error, queue.situation(reply_begun=writer.begun))
        if action is Action.RETRY:
            await asyncio.sleep(queue.backoff_s)
        elif action is not Action.NEXT_REPLICA:
            raise queue.take_error()  # `send` decides on a fallback, once the hold has let this error go.


def _held_writer(
    gateway: Gateway, client: Downstream, request: ValidatedRequest, plan: Plan, count: PromptCount
) -> ReplyWriter:
    """Work out the call's deadline, and return a writer that keeps to it from now."""
    call = plan.call
    size = count.size
    if size is None:
        raise RuntimeError("a held request has not been measured")
    curve = gateway.isolation.deadlines.curve(call.route, call.dialect.work, counted=size.counted)
    if curve.source != "calibration":  # Only a calibration shows how far off the best estimate is.
        size = size._replace(hold_tokens=max(size.hold_tokens, size.high_estimate))
    terms = terms_for(call, size, plan.status.door, curve, proven=plan.proven)

    request.log.deadline_seconds = terms.deadline + terms.stop_string_seconds
    request.log.deadline_source = curve.source
    if curve.is_far_beyond(size.hold_tokens):
        request.log.deadline_source = "extrapolation"
        gateway.alarms.warn_of_extrapolation(call.route, curve, size.hold_tokens)
    curve_key = (call.route.model, call.dialect.work, curve.source)
    on_release = partial(gateway.alarms.check_overruns, call.route)
    return gateway.holds.new_writer(client, request.policy.tenant, curve_key, terms, on_release)


def _fallbacks(request: ValidatedRequest, plan: Plan) -> list[Route]:
    """Return the routes that may serve the request in place of the plan's, in order."""
    call = plan.call
    if not call.dialect.runs_model:
        return []
    routes = request.snapshot.fallbacks(request.policy, call.route)
    if call.account_bound:  # It refers to something that only this upstream has.
        return [route for route in routes if route.upstream_name == call.route.upstream_name]
    return routes


def _affinity(request: ValidatedRequest, call: WalledCall) -> Affinity:
    """Digest the start of the prompt, so that requests which share it go to the replica that has it cached."""
    route = call.route
    opening = request.dialect.opening(request.fields)
    first_turn = opening.first_turn[:_AFFINITY_CHARACTERS]
    start = (opening.system_text[:_AFFINITY_CHARACTERS] + first_turn)[:_AFFINITY_CHARACTERS]
    prefix = blake2b(repr((request.partition.name, route.model, start)).encode(), digest_size=16).digest()
    conversation = blake2b(prefix + first_turn.encode(), digest_size=16).digest()
    if call.walls.public:
        public_prefix = blake2b((route.model + call.walls.public.prefix.digest).encode(), digest_size=16).digest()
        return Affinity(public_prefix, conversation, is_public=True)
    return Affinity(prefix, conversation)
