"""What a failed request means.

obstore gives the status and the service's code only as text. That text holds the request's URL, which may hold a
signature, and the service's answer, which may repeat a key. So it is only matched, and never shown.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,60})</Code>")


class Cause(Enum):
    NO_OBJECT = auto()
    CHANGED = auto()
    ARCHIVED = auto()
    BAD_KEY = auto()
    """A listing holds a key that obstore cannot take as a path."""
    NO_BUCKET = auto()
    DENIED = auto()
    EXPIRED = auto()
    BAD_CREDENTIALS = auto()
    NO_TOKEN = auto()
    WRONG_REGION = auto()
    WRONG_CLOCK = auto()
    REFUSED = auto()
    THROTTLED = auto()
    SERVER_ERROR = auto()
    NO_CONNECTION = auto()


_CODES = {
    Cause.NO_BUCKET: "NoSuchBucket ContainerNotFound ContainerBeingDeleted InvalidBucketName",
    Cause.ARCHIVED: "InvalidObjectState BlobArchived BlobBeingRehydrated",
    Cause.EXPIRED: "ExpiredToken TokenRefreshRequired InvalidToken InvalidTokenId",
    Cause.BAD_CREDENTIALS: "InvalidAccessKeyId SignatureDoesNotMatch AuthenticationFailed InvalidAuthenticationInfo",
    Cause.WRONG_REGION: "PermanentRedirect AuthorizationHeaderMalformed IllegalLocationConstraintException",
    Cause.WRONG_CLOCK: "RequestTimeTooSkewed",
    Cause.THROTTLED: "SlowDown SlowDownRead ServerBusy",
    Cause.NO_CONNECTION: "RequestTimeout",
}
_BY_CODE = {code: cause for cause, codes in _CODES.items() for code in codes.split()}
_BY_STATUS = {
    401: Cause.BAD_CREDENTIALS,
    403: Cause.DENIED,
    404: Cause.NO_OBJECT,
    408: Cause.NO_CONNECTION,
    412: Cause.CHANGED,
    416: Cause.CHANGED,
    429: Cause.THROTTLED,
    503: Cause.THROTTLED,  # the answer to a HEAD has no body to tell SlowDown from other causes
}
_BY_TEXT = {
    "Error performing token request": Cause.NO_TOKEN,
    "Received redirect without LOCATION": Cause.WRONG_REGION,
    "whilst parsing path segment": Cause.BAD_KEY,
    "contained empty path segment": Cause.BAD_KEY,
}
_MESSAGES = {
    Cause.NO_BUCKET: "there is no such bucket; check its name and the endpoint",
    Cause.DENIED: "access is denied; let these credentials list the bucket and read its objects",
    Cause.EXPIRED: "the credentials have expired; renew them",
    Cause.BAD_CREDENTIALS: "the credentials are refused; check the key and its secret, or renew them",
    Cause.NO_TOKEN: "no access token could be had; check the credentials, or log in again",
    Cause.WRONG_REGION: "the bucket is in another region; set AWS_REGION to it",
    Cause.WRONG_CLOCK: "this machine's clock is too far from the service's; set the clock",
    Cause.THROTTLED: "the service is busy or throttling requests; try again later",
    Cause.SERVER_ERROR: "the service is failing; try again later",
    Cause.NO_CONNECTION: "the service cannot be reached, or cuts the connection; check the network and the endpoint",
}


@dataclass(frozen=True, slots=True)
class Failure:
    cause: Cause
    detail: str = ""
    """The status and the service's code, such as `403 AccessDenied`."""

    @property
    def is_brief(self) -> bool:
        """Whether the same request may succeed in a moment."""
        return self.cause in (Cause.THROTTLED, Cause.SERVER_ERROR, Cause.NO_CONNECTION)

    @property
    def message(self) -> str:
        message = _MESSAGES.get(self.cause, "the service refuses the request; check the endpoint and its settings")
        return message.replace(";", f" ({self.detail});", 1) if self.detail else message


def classify(error_text: str) -> Failure:
    found, named = _STATUS.search(error_text), _CODE.search(error_text)
    status, code = int(found[1]) if found else 0, named[1] if named else ""
    detail = f"{status or ''} {code}".strip()
    if "invalid peer certificate" in error_text:
        return Failure(Cause.REFUSED, "its TLS certificate is not trusted")
    if cause := next((cause for text, cause in _BY_TEXT.items() if text in error_text), None):
        return Failure(cause, detail)
    other = Cause.SERVER_ERROR if status >= 500 else Cause.REFUSED if status else Cause.NO_CONNECTION
    return Failure(_BY_CODE.get(code) or _BY_STATUS.get(status, other), detail)
