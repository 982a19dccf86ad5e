"""Posts a batch to the upstream. It verifies the certificate, follows no redirect, and has a deadline for the whole."""

import asyncio
import gzip
import json
import ssl
from contextlib import suppress
from importlib.metadata import version

import anyio
import httpx
from pydantic import ValidationError

from monitor.config.settings import Settings
from monitor.errors import ServiceUnavailable, UserError
from monitor.uploads.protocol import MAX_JSON_BYTES, ROUTE, Batch, Receipt
from monitor.util.text import printable

_DEADLINE_SECONDS = 90.0
_CONNECT_SECONDS = 10.0
_LONGEST_RETRY_AFTER = 60.0
LIMITS = httpx.Limits(keepalive_expiry=2)
"""The server closes an idle connection after 5 s, and a request that is sent at that moment would fail."""


class UploadFailed(ServiceUnavailable):
    """The batch may or may not have been applied. `needs_a_person` says that waiting will not help."""

    def __init__(self, message: str, needs_a_person: bool = False) -> None:
        super().__init__(message)
        self.needs_a_person = needs_a_person


class Throttled(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class UpstreamClient:
    """For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        assert settings.upstream is not None
        if settings.upstream_token is None:
            raise UserError("upstream needs a token; set CKPTMON_UPSTREAM_TOKEN to what `ckptmon token add` printed.")
        try:
            context = ssl.create_default_context(cafile=settings.upstream_ca)
        except OSError as error:
            cause = "it holds no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
            raise UserError(f"{settings.upstream_ca}: {cause}; check upstream_ca.") from None
        self._address, self._runner = settings.upstream, asyncio.Runner(loop_factory=asyncio.new_event_loop)
        headers = {
            "Authorization": f"Bearer {settings.upstream_token}",
            "Content-Type": "application/json",
            "Content-Encoding": "gzip",
            "Accept-Encoding": "identity",
            "User-Agent": f"ckptmon/{version('checkpoint-monitor')}",
        }
        try:
            self._client = httpx.AsyncClient(
                headers=headers,
                verify=context,
                follow_redirects=False,
                limits=LIMITS,
                timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
                trust_env=settings.upstream.startswith("https:"),  # plain HTTP must not leave loopback through a proxy
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise UserError("the proxy in HTTPS_PROXY or ALL_PROXY cannot be used; give an http:// proxy.") from None

    def post(self, batch: Batch) -> Receipt:
        """Raises UploadFailed or Throttled."""
        body = gzip.compress(batch.model_dump_json(exclude_defaults=True).encode(), compresslevel=3)
        try:
            response, content = self._runner.run(self._exchange(body))
        except TimeoutError:
            raise self._failed(f"no answer within {_DEADLINE_SECONDS:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise self._failed(f"its certificate is not trusted ({error}); check upstream_ca", True) from None
            raise self._failed(f"it cannot be reached ({str(error) or type(error).__name__})") from None
        return self._receipt(response, content)

    async def _exchange(self, body: bytes) -> tuple[httpx.Response, bytes]:
        content = bytearray()
        with anyio.fail_after(_DEADLINE_SECONDS):
            async with self._client.stream("POST", self._address + ROUTE, content=body) as response:
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > MAX_JSON_BYTES:
                        raise self._failed("its answer has no end", True)
        return response, bytes(content)

    def _receipt(self, response: httpx.Response, content: bytes) -> Receipt:
        status = response.status_code
        if status == 429:
            seconds = response.headers.get("retry-after", "")
            raise Throttled(min(float(seconds), _LONGEST_RETRY_AFTER) if seconds.isdecimal() else 1)
        if 300 <= status < 400:
            raise self._failed("it redirects, and a token is never sent on; give its final address", True)
        if status == 200:
            with suppress(ValidationError):
                return Receipt.model_validate_json(content)
        if status in (200, 404, 405):
            raise self._failed("it is no `ckptmon serve` of this version; check the address", True)
        detail = response.reason_phrase
        with suppress(ValueError, KeyError, TypeError):
            detail = printable(str(json.loads(content)["detail"]))[:300]
        raise self._failed(f"it answers {status}: {detail}", needs_a_person=status < 500 and status != 408)

    def _failed(self, cause: str, needs_a_person: bool = False) -> UploadFailed:
        return UploadFailed(f"upstream {self._address}: {cause}.", needs_a_person)
