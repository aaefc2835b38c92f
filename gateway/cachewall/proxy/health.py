"""The routes by which a load balancer asks whether the gateway is alive and ready."""

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from cachewall.proxy.gateway import Gateway


def health_routes(gateway: Gateway) -> list[Route]:
    """Return `/healthz` and `/readyz`, which both ports serve."""

    async def readiness(_: Request) -> JSONResponse:
        if gateway.draining():
            return JSONResponse({"status": "draining"}, 503)
        if not gateway.state.ready:
            return JSONResponse({"status": "waiting for the state"}, 503)
        return JSONResponse({"status": "ready"})

    return [Route("/healthz", JSONResponse({"status": "ok"})), Route("/readyz", readiness)]
