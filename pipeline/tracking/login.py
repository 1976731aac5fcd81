"""Admitting only the UI's owner, as Jupyter does: the printed address carries a token, which sets a cookie."""

import hmac
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send


def behind_token(app: ASGIApp, token: str) -> ASGIApp:
    def is_token(given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), token.encode())

    def answer_in_place(request: HTTPConnection) -> Response | None:
        host = request.headers.get("host", "")
        # Browsers share cookies among a host's ports. The port in the address keeps two tunnels' cookies apart.
        cookie = "looped-ui-" + "".join(filter(str.isdigit, host.rpartition(":")[2]))
        if urlsplit(request.headers.get("origin", f"//{host}")).netloc != host:
            # MLflow trusts any page on this machine, and the browser would add the cookie to that page's requests.
            return PlainTextResponse("Requests from other pages are refused.", 403)
        if is_token(request.query_params.get("token", "")):
            welcome = RedirectResponse("./", 303)  # so that the token leaves the address bar
            welcome.set_cookie(cookie, token, httponly=True, samesite="lax")
            return welcome if request.url.path == "/" else None
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")  # from MLflow's client
        if is_token(request.cookies.get(cookie, "")) or is_token(bearer):
            return None
        return PlainTextResponse("Open the address that `looped ui` printed, with its token.", 403)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = None if scope["type"] == "lifespan" else answer_in_place(HTTPConnection(scope))
        await (answer or app)(scope, receive, send)

    return guarded
