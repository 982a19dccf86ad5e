"""What users can set about the federation's rules."""

from pydantic import Field

from monitor.util.setting_types import Section, Strings


class FederationRuleSettings(Section):
    expected_clients: Strings = Field(
        default=(),
        description="Clients that must report in every round. If empty, they are learnt where all always report.",
    )
    norm_factor: float = Field(
        default=3.0,
        gt=1,
        description="client_norm: how many times off its own usual a client's ratio to the median is, twice running.",
    )
    norm_limit: float = Field(
        default=10.0, gt=1, description="client_norm: the ratio to the round's median that is reported at once."
    )
    reversed_cosine: float = Field(
        default=-0.3,
        ge=-1,
        le=1,
        description="client_direction: a cosine to its own recent updates below this, twice running, is reported.",
    )
    unrelated_cosine: float = Field(
        default=0.1,
        ge=-1,
        le=1,
        description="client_direction: a cosine below this, three times running, is reported where it is usually high.",
    )
    duplicate_cosine: float = Field(
        default=0.9999, gt=0, le=1, description="client_duplicate: the least cosine at which an update can be a copy."
    )
    residual_factor: float = Field(
        default=3.0,
        gt=1,
        description="aggregation_mismatch: how many times its recent highest the residual is, twice running.",
    )
    buffer_factor: float = Field(
        default=3.5,
        gt=1,
        description="client_buffers: how many times the other clients' variance a BatchNorm layer sees, twice running.",
    )
    stale_ratio: float = Field(
        default=0.97,
        gt=0,
        le=1,
        description="client_stale: the distance to an earlier global model, over that to the given one, is below this.",
    )
    outlier_factor: float = Field(
        default=2.5,
        gt=1,
        description="client_outlier: how many times the others' a new client's update is, allowing for its size.",
    )
    weight_factor: float = Field(
        default=8.0,
        gt=1,
        description="client_weight: how many times off its usual one, or its example count, a client's weight is.",
    )
    collusion_cosine: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="client_collusion: the least cosine at which two clients that were always alike are reported.",
    )
