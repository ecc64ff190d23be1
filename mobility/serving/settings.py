"""The settings of `mobility serve` and `serve deploy`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mobility.runtime.session import get_cpu_count
from mobility.settings import Settings

# A role is one Serve application. Routes and recovery share a kind of model.
Role = Literal["routes", "recovery", "destinations"]
ModelKind = Literal["routes", "destinations"]
MODEL_KINDS: dict[Role, ModelKind] = {"routes": "routes", "recovery": "routes", "destinations": "destinations"}
ENDPOINT_ROLES: dict[str, Role] = {
    **dict.fromkeys(
        ("routes", "route", "nearest", "table", "matrix", "score", "aggregate", "traffic", "network"), "routes"
    ),
    **dict.fromkeys(("recover", "match"), "recovery"),
    "destinations": "destinations",
}


class RequestLimits(Settings):
    """The limits of one request."""

    body_bytes: int = Field(8 << 20, ge=1024)
    body_timeout_s: float = Field(60, gt=0)
    queries: int = Field(50_000, ge=1)
    gps: int = Field(50_000, ge=1)
    stays: int = Field(20_000, ge=1)
    routes: int = Field(50_000, ge=1)
    speeds: int = Field(200_000, ge=1)
    closures: int = Field(10_000, ge=1)
    """Also the number that the server holds."""
    closure_bytes: int = Field(16 << 20, ge=1024)
    """The total size of the closures that the server holds, with their polygons and the ids of their edges."""
    route_points: int = Field(100, ge=2)
    match_points: int = Field(1000, ge=2)
    matrix_points: int = Field(5000, ge=2)
    matrix_cells: int = Field(1_000_000, ge=1)
    match_expansions: int = Field(20_000_000, ge=1)
    """The links that the matcher's searches may expand, which bounds its time."""
    result_bytes: int = Field(128 << 20, ge=1024)
    """The size of the results as an Arrow table."""


class ScalingSettings(Settings):
    """The scaling of one deployment. Fields that Serve's `AutoscalingConfig` also has are passed to it."""

    min_replicas: int = Field(1, ge=1)
    max_replicas: int = Field(default_factory=get_cpu_count, ge=1)
    target_ongoing_requests: float = Field(8, gt=0)
    upscale_delay_s: float = Field(10, ge=0)
    downscale_delay_s: float = Field(120, ge=0)
    look_back_period_s: float = Field(10, ge=1)
    num_cpus: float = Field(0.25, ge=0)
    """Reserved for each replica. At 0.25, all three deployments can run one replica for each core."""
    max_batch_size: int = Field(128, ge=1)
    max_queue: int = Field(256, ge=1)
    """The number of queued and running requests above which a replica returns 429."""

    @model_validator(mode="after")
    def _check_replica_range(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas exceeds max_replicas, which is {self.max_replicas}")
        return self


class ScalingByRole(Settings):
    routes: ScalingSettings = ScalingSettings()
    recovery: ScalingSettings = ScalingSettings()
    destinations: ScalingSettings = ScalingSettings()


class ServingSettings(Settings):
    routes: str | None = None
    """A route model's directory or URI."""
    destinations: str | None = None
    """A destination model's directory or URI."""
    watch_s: float = Field(5, gt=0)
    """The interval at which those paths are checked for a new model."""
    shutdown_timeout_s: float = Field(120, ge=0)
    """How long a stopping server or replica waits for the requests that it has accepted."""
    allow_no_token: bool = False
    """Disable authentication."""
    origins: tuple[Annotated[str, Field(pattern=r"^https?://[^/\s*]+$")], ...] = ()
    """The origins whose pages may call the API, such as https://maps.example.com."""
    limits: RequestLimits = RequestLimits()
    scaling: ScalingByRole = ScalingByRole()

    @property
    def models(self) -> dict[ModelKind, str]:
        paths: dict[ModelKind, str | None] = {"routes": self.routes, "destinations": self.destinations}
        return {kind: path for kind, path in paths.items() if path}

    @property
    def roles(self) -> list[Role]:
        """The first role's application also serves the paths that belong to no role."""
        return [role for role, kind in MODEL_KINDS.items() if kind in self.models]
