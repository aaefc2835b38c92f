"""The send stage: trying a model's replicas and then its fallbacks, until one answers."""

import asyncio
from functools import partial
from hashlib import blake2b

from cachewall.calls.relay import Ending
from cachewall.proxy.attempt import attempt_on
from cachewall.proxy.door import PromptCount, pass_door
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.heartbeats import Heartbeats
from cachewall.proxy.hold_terms import terms_for
from cachewall.proxy.plan import Plan, make_plan
from cachewall.proxy.reply_writer import ReplyWriter
from cachewall.proxy.request import ValidatedRequest
from cachewall.proxy.retry import Action, ReplicaQueue, Situation, next_action
from cachewall.upstreams.replicas import Affinity
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import UnreachableError
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError

_AFFINITY_CHARACTERS = 1024


async def send(gateway: Gateway, client: Downstream, request: ValidatedRequest, plan: Plan) -> Ending:
    """Send a planned call and pass its reply on, all but the last bytes, which are returned.

    If the model fails before the client has any output, its fallbacks are tried. If they fail too, the error raised is
    that of the model which was asked for.
    """
    with UntilClientLeaves(client.receive, client.linger), Heartbeats(client, streamed=request.streamed):
        try:
            return await _send_to_model(gateway, client, request, plan)
        except ApiError as error:
            fallbacks = _fallbacks(request, plan)
            action = next_action(error, Situation(client_has_output=client.has_output, fallbacks=len(fallbacks)))
            while action is Action.FALL_BACK:
                try:
                    fallback_plan = await make_plan(gateway, request, fallbacks.pop(0))
                    return await _send_to_model(gateway, client, request, fallback_plan)
                except ApiError as fallback_error:
                    situation = Situation(client.has_output, fallbacks=len(fallbacks), on_fallback=True)
                    action = next_action(fallback_error, situation)
                    if action is Action.GIVE_UP:
                        raise
            request.log.model = plan.call.route.model
            raise


async def _send_to_model(gateway: Gateway, client: Downstream, request: ValidatedRequest, plan: Plan) -> Ending:
    """Pass the door, and try the model's replicas. The hold covers all the attempts, and their errors too."""
    if not plan.replicas:
        raise ApiError("upstream_unavailable", "No replica is left for this model.")
    count = await pass_door(gateway, request, plan)
    request.log.model = plan.call.route.model
    client.reply.set_or_clear("x-cachewall-dropped", plan.call.dropped)
    client.own_prompt_tokens = count.own_tokens

    writer = _held_writer(gateway, client, request, plan, count) if plan.held else ReplyWriter(client)
    # Cancelling during the hand-off from prefill to decode is what trips SGLang's late writes.
    client.before_cancel = partial(writer.linger, for_first_token=plan.status.disaggregated)
    try:
        ending = await writer.deliver(partial(_try_replicas, gateway, request, plan, count, writer))
    finally:
        client.before_cancel = None
    client.note_output(writer.output_tokens)
    return ending


async def _try_replicas(
    gateway: Gateway, request: ValidatedRequest, plan: Plan, count: PromptCount, writer: ReplyWriter
) -> Ending:
    """Attempt the call on one replica after another, for as long as `next_action` says so."""
    replicas = plan.replicas
    affinity = None
    if len(replicas) > 1:
        affinity = _affinity(request, plan.call.route)
        replicas = gateway.replica_pool.rank(replicas, affinity)
    queue = ReplicaQueue(replicas, plan.call.route.upstream.retries)

    while True:
        replica = queue.take()
        if affinity:
            gateway.replica_pool.remember(affinity, replica)
        try:
            return await attempt_on(gateway, request, plan.call, count, replica, writer)
        except ApiError as error:
            if isinstance(error, UnreachableError):
                replica.mark_unreachable(error)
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


def _affinity(request: ValidatedRequest, route: Route) -> Affinity:
    """Digest the start of the prompt, so that requests which share it go to the replica that has it cached."""
    system, first_turn = request.dialect.opening(request.fields)
    first_turn = first_turn[:_AFFINITY_CHARACTERS]
    start = (system[:_AFFINITY_CHARACTERS] + first_turn)[:_AFFINITY_CHARACTERS]
    prefix = blake2b(repr((request.partition.name, route.model, start)).encode(), digest_size=16).digest()
    conversation = blake2b(prefix + first_turn.encode(), digest_size=16).digest()
    return Affinity(prefix, conversation)
