"""Settings of `routes aggregate`."""

from typing import Literal

from pydantic import Field

from mobility.settings import Settings

Period = Literal["hour_of_day", "hour_of_week", "hour"]


class AggregationSettings(Settings):
    min_vehicles: int = Field(5, ge=1)
    """A row of fewer distinct vehicles is left out. Without `vehicle_id`, each trip counts as a vehicle."""
    period: Period = "hour_of_day"
    """`hour` is from 0 to 23, from 0 (Monday 00:00) to 167, or a timestamp. All are local."""
    h3_resolution: int = Field(8, ge=0, le=12)
    """The H3 resolution of origins and destinations. A cell of resolution 8 is about 900 m across."""
