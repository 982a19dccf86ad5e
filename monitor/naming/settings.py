"""The settings that say which files count and how they are grouped."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from monitor.naming.patterns import compiled
from monitor.util.setting_types import Section, Strings


def _usable(pattern: str) -> str:
    compiled(pattern)
    return pattern


Pattern = Annotated[str, AfterValidator(_usable)]


class FederationLayout(Section):
    global_pattern: Pattern | None = Field(None, description="Where the global models are, with {round}.")
    client_pattern: Pattern | None = Field(None, description="Where the clients' files are, with {round} and {client}.")

    @model_validator(mode="after")
    def _names_the_client(self) -> Self:
        if self.client_pattern and "{client}" not in self.client_pattern:
            raise ValueError("client_pattern needs {client}")
        if self.global_pattern and "{client}" in self.global_pattern:
            raise ValueError("global_pattern cannot have {client}")
        return self


class Grouping(Section):
    pattern: Pattern | None = Field(
        None,
        description="Take only paths like this, with {step}, {round}, {client}, * and **/, in place of the guess.",
    )
    include: Strings = Field((), description="Take only paths that match one of these globs.")
    exclude: Strings = Field((), description="Leave out files and folders that match one of these globs.")
    follow_links: bool = Field(False, description="Follow links that leave the watched folder.")
    federation: FederationLayout = FederationLayout()
