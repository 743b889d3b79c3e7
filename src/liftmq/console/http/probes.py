"""/healthz and /readyz, which need no login and tell nothing but whether to send work here."""

from collections.abc import Awaitable, Callable

from aiohttp import web

# Says why the server is not ready, or None if it is.
Readiness = Callable[[], Awaitable[str | None]]


def probe_routes(readiness: Readiness) -> list[web.RouteDef]:
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        problem = await readiness()
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    return [web.get("/healthz", health), web.get("/readyz", ready)]
