"""The routes by which a load balancer asks whether the gateway is alive and ready."""

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from cachewall.proxy.gateway import Gateway


def health_routes(gateway: Gateway) -> list[Route]:
    """Return `/healthz` and `/readyz`, which both ports serve."""

    async def readiness(_: Request) -> JSONResponse:
        overdue = gateway.watchdog.overdue
        if gateway.draining():
            status = "draining"
        elif not gateway.state.ready:
            status = "waiting for the state"
        elif any(job.essential for job in overdue):
            status = "stalled"
        else:
            status = "ready"
        body: dict[str, object] = {"status": status}
        if overdue:
            body["overdue"] = [job.name for job in overdue]
        return JSONResponse(body, 200 if status == "ready" else 503)

    return [Route("/healthz", JSONResponse({"status": "ok"})), Route("/readyz", readiness)]
