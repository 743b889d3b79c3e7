"""What every request passes: checks of where it is from and for, safe headers, and errors as JSON."""

import ipaddress
import logging
import re
import socket
from collections.abc import Collection
from typing import Final

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from liftmq.client.errors import (
    AlreadyExistsError,
    ClientError,
    NoReplyError,
    NotFoundError,
    SendError,
    SendUnconfirmedError,
    ServerError,
    UnreachableError,
    UsageError,
)
from liftmq.config.network import is_loopback
from liftmq.errors import LiftmqError
from liftmq.protocol.codes import Status
from liftmq.protocol.errors import Refusal, quoted

_HEADERS: Final = {
    # Trusted Types make the browser refuse any script's attempt to turn text into markup.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; object-src 'none'; form-action 'self'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "liftmq",
}
_HOST: Final = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{1,5})?")
_BY_STATUS: Final[dict[int | None, int]] = {
    Status.INVALID_PARAMETER: 400,
    Status.MESSAGE_ILLEGAL: 400,
    Status.SUBSCRIPTION_PARSE_FAILED: 400,
    Status.NO_PERMISSION: 403,
    Status.TOPIC_NOT_EXIST: 404,
    Status.SUBSCRIPTION_GROUP_NOT_EXIST: 404,
    Status.QUERY_NOT_FOUND: 404,
    Status.ILLEGAL_OPERATION: 409,
    Status.FLOW_CONTROL: 429,
    Status.REQUEST_CODE_NOT_SUPPORTED: 501,
    Status.SYSTEM_BUSY: 503,
    Status.SERVICE_NOT_AVAILABLE: 503,
    None: 503,
}
_BY_CLASS: Final = (
    (UsageError, 400),
    (NotFoundError, 404),
    (AlreadyExistsError, 409),
    (UnreachableError, 503),
    (NoReplyError | SendUnconfirmedError, 504),
)

log = logging.getLogger(__name__)


class Problem(msgspec.Struct):
    """Every error's body. With status 504, a change may have been made all the same."""

    error: str


class HttpError(LiftmqError):
    """Raised to answer with this status, and the text as the error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value) + b"\n", status=status, content_type="application/json"
    )


def guarded_app(bind_address: str, hosts: Collection[str] | None, max_body: int = 1024) -> web.Application:
    """`hosts` are the names that it answers to, beside this machine's own. None allows any."""
    app = web.Application(middlewares=[_gate(bind_address, hosts)], client_max_size=max_body)
    app.on_response_prepare.append(_add_headers)
    return app


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


def _gate(bind_address: str, hosts: Collection[str] | None) -> Middleware:
    is_local = is_loopback(bind_address)
    names = {name.lower() for name in (bind_address, *(hosts or ()))}
    if not is_local:
        names.add(socket.gethostname().lower())

    def is_own(host: str) -> bool:
        """A foreign name may be one that an attacker's page has pointed here. A number cannot be."""
        match = _HOST.fullmatch(host.lower())
        name = (match[1] or match[2]) if match else ""
        return is_loopback(name) or name in names or (not is_local and _is_ip(name))

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            host = request.headers.get("Host", "")
            if hosts is not None and not is_own(host):
                raise HttpError(403, f"this server does not answer to {quoted(host)}: see consoleHosts")
            _refuse_cross_site(request, host)
            return await handler(request)
        except Exception as error:
            if request.writer.output_size > 0:  # Only a broken connection can still say that it failed.
                raise
            return _as_response(error, request)

    return gate


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _refuse_cross_site(request: web.Request, host: str) -> None:
    """Browsers say which site a request is from. Other clients need not, since no page can drive them."""
    if request.method == "GET" and request.path == "/":  # A link to the console. The page holds no data.
        return
    origin = request.headers.get("Origin")
    is_foreign = origin is not None and origin.lower() not in (
        f"{s}://{host.lower()}" for s in ("http", "https")
    )
    if is_foreign or request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise HttpError(403, "requests from other sites are refused")


def _as_response(error: Exception, request: web.Request) -> web.Response:
    status, text = _status_of(error), str(error)
    if isinstance(error, web.HTTPException):
        text = (error.text or error.reason) if status == 413 else error.reason.lower()
    elif isinstance(error, ServerError) and status < 500:
        text = error.remark
    elif status == 500:
        log.error("%s %s failed", request.method, quoted(request.path), exc_info=error)
        text = "the console failed: see its log"
    response = json_response(Problem(text), status)
    # The page has a form of its own, and the challenge would put the browser's over it.
    if status == 401 and "X-Requested-With" not in request.headers:
        response.headers["WWW-Authenticate"] = 'Basic realm="liftmq", charset="UTF-8"'
    return response


def _status_of(error: Exception) -> int:
    if isinstance(error, HttpError | web.HTTPException):
        return error.status
    for kind, status in _BY_CLASS:
        if isinstance(error, kind):
            return status
    if isinstance(error, ServerError | SendError | Refusal):
        return _BY_STATUS.get(error.status, 502)
    if isinstance(error, ConnectionError | web.RequestPayloadError):
        return 400
    return 502 if isinstance(error, ClientError) else 500
