"""The HTTP server's application: /metrics and /healthz, and behind them the pages and the API."""

from anyio import to_thread
from starlette.applications import Starlette
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from monitor.web.backend import Backend
from monitor.web.scrape import Scraper


class _LazyViewer:
    """Builds the pages and the API at their first request. A daemon that is only scraped never imports them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            app = await to_thread.run_sync(self._build)
            self._app = self._app or app
        await self._app(scope, receive, send)

    def _build(self) -> ASGIApp:
        from monitor.web.viewer import create_viewer

        return create_viewer(self._backend)


def create_app(backend: Backend, site: str | None) -> Starlette:
    """`site` is the one whose streams /metrics exports; None means all."""
    scraper = Scraper(backend, site)
    open_to_all = [Route("/metrics", scraper.metrics), Route("/healthz", scraper.healthz)]
    return Starlette(routes=[*open_to_all, Mount("", _LazyViewer(backend))])
