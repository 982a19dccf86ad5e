"""What identifies a view, and its URL."""

from enum import StrEnum
from typing import Annotated
from urllib.parse import urlencode

from pydantic import BaseModel, ConfigDict, Field

from monitor.reports.lookup import Subject
from monitor.reports.records import Finding, Stream
from monitor.reports.sql import Steps
from monitor.rules.registry import RULES

Number = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class View(StrEnum):
    """Each value is the view's path. All lie side by side, so that relative links work under a proxy's prefix."""

    OVERVIEW = ""
    RUN = "run"
    TENSOR = "tensor"
    COMPARE = "compare"
    FEDERATION = "federation"
    ROUND = "round"
    CLIENT = "client"


class Address(BaseModel):
    """Names go into the query, since they can hold slashes and dots."""

    model_config = ConfigDict(frozen=True)

    view: View = View.OVERVIEW
    stream: Name | None = None
    federation: Name | None = None
    site: Name | None = None
    other: Name | None = None
    """The stream to compare with."""
    other_site: Name | None = None
    layer: Name | None = None
    tensor: Name | None = None
    attempt: Number | None = None
    round: Number | None = None
    first: Number | None = None
    last: Number | None = None
    more: bool | None = None
    """Take longer, for more saves in the map of a large model."""
    finding: Number | None = None
    """The one to point out."""
    name: Name | None = None
    """Filters a list of runs."""
    page: Number | None = None

    @property
    def url(self) -> str:
        query = urlencode(self.parameters(), safe="/")
        return f"./{self.view}?{query}" if query else f"./{self.view}"

    @property
    def steps(self) -> Steps:
        return Steps(self.first, self.last, self.attempt)

    def parameters(self) -> dict[str, str | int]:
        return self.model_dump(exclude={"view"}, exclude_none=True)

    def but(self, **changes: str | int | None) -> "Address":
        """A copy with these fields changed. It points out no finding."""
        return Address.model_validate(self.model_dump() | {"finding": None} | changes)


def of_run(stream: Stream) -> Address:
    return Address(view=View.RUN, stream=stream.name, site=stream.site)


def of_stream(stream: Stream) -> Address:
    """A client's evidence, or a run's layers."""
    return Address(view=View.RUN if stream.client is None else View.CLIENT, stream=stream.name, site=stream.site)


def of_subject(subject: Subject) -> Address:
    if subject.federation_id:
        return Address(view=View.FEDERATION, federation=subject.name, site=subject.sites[0])
    return of_stream(subject.streams[0])


def is_about_a_round(finding: Finding) -> bool:
    return finding.rule in RULES and RULES[finding.rule].scope == "federation"


def of_name(finding: Finding, name: str) -> Address:
    """Of one of a finding's `tensors`. A federation's rules name layers there."""
    run = Address(view=View.RUN, stream=finding.stream, site=finding.site)
    return run.but(layer=name) if is_about_a_round(finding) else run.but(view=View.TENSOR, tensor=name)
