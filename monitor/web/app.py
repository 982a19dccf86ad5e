"""The routes of the HTTP server."""

from starlette.applications import Starlette
from starlette.routing import Route

from monitor.config.settings import Settings
from monitor.store.database import Database
from monitor.web.health import DaemonMonitor
from monitor.web.scrape import Scraper


def create_app(
    settings: Settings, database: Database, site: str | None, monitor: DaemonMonitor | None, host: str
) -> Starlette:
    """`host` is the address that the server is bound to."""
    scraper = Scraper(database, site, monitor, settings.metrics.max_clients)
    return Starlette(routes=[Route("/metrics", scraper.metrics), Route("/healthz", scraper.healthz)])
