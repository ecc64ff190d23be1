"""User settings of route recovery, and the weights of the decoder."""

import math
from typing import NamedTuple

from pydantic import Field

from mobility.settings import Settings


class RecoverySettings(Settings):
    noise_m: float | None = Field(None, gt=0, le=200)
    """The standard deviation of GPS error along one axis. By default it is estimated for each trip."""
    max_speed_kph: float | None = Field(None, gt=0)
    """The maximum speed between two fixes, and on any edge of a recovered route. Default: the profile's."""
    max_gap_s: float = Field(600, gt=0)
    """A longer gap that is also three times the typical interval ends a vehicle's trip, and may end a trip's part."""
    stop_s: float = Field(300, gt=0)
    """A vehicle's trip ends where it stays for this long."""
    stop_radius_m: float = Field(50, gt=0)
    """The radius within which the fixes of a stopped vehicle lie."""


class DecoderWeights(NamedTuple):
    """Costs are in nats unless the name has a unit. All values are floats, so that one compiled kernel serves."""

    # A detour costs one nat for every `detour_scale_m + detour_scale_ratio * reach` metres. A step's reach is its
    # straight-line distance or the distance that a slow vehicle covers in its time, whichever is longer.
    detour_scale_m: float
    detour_scale_ratio: float
    # After decoding, a route is split at each step whose detour needs more extra speed than this. A higher detour cost
    # is no substitute: the decoder avoids it by moving the neighbouring fixes to a parallel road.
    max_detour_speed_mps: float
    # A fix's distance from the road follows Student's t. Its scale combines the road's width and position error,
    # `road_error_m`, with `noise_gain` times the estimated GPS noise.
    degrees_of_freedom: float
    road_error_m: float
    noise_gain: float
    # Coefficients of the squared log ratio of a step's typical time to its elapsed time, above and below 1.
    too_fast_cost: float
    too_slow_cost: float
    u_turn_cost: float
    # Leaving the map and returning costs `break_cost`, plus `break_cost_per_s` for each second of the step, up to
    # `max_break_cost`. The longer a step, the likelier it is that a detour without a fix on it was really driven.
    break_cost: float
    break_cost_per_s: float
    max_break_cost: float
    # Added to a break that has no off-map observation, which could otherwise hop cheaply between parallel roads.
    jump_cost: float
    # The emission cost of an off-map observation, and its growth with the length of the step.
    off_map_cost: float
    off_map_cost_per_s: float
    # The search prunes candidates that trail the best by more than either of these.
    beam_width: float
    beam_width_m: float
    # The A* heuristic is this multiple of the straight-line distance.
    heuristic_weight: float
    # A first or last edge that continues straight is kept if at least this much of it was driven.
    min_straight_stub_m: float


NETWORK_WEIGHTS = DecoderWeights(
    detour_scale_m=75.0,
    detour_scale_ratio=0.1,
    max_detour_speed_mps=12.0,
    degrees_of_freedom=10.0,
    road_error_m=8.0,
    noise_gain=1.3,
    too_fast_cost=1.5,
    too_slow_cost=0.0,
    u_turn_cost=1.5,
    break_cost=6.0,
    break_cost_per_s=0.12,
    max_break_cost=40.0,
    off_map_cost=4.7,
    off_map_cost_per_s=0.08,
    jump_cost=6.0,
    beam_width=2.5,
    beam_width_m=300.0,
    heuristic_weight=1.0,
    min_straight_stub_m=8.0,
)
LEARNED_WEIGHTS = DecoderWeights(
    detour_scale_m=220.0,
    detour_scale_ratio=0.12,
    max_detour_speed_mps=12.0,
    degrees_of_freedom=20.0,
    road_error_m=3.0,
    noise_gain=1.0,
    too_fast_cost=4.0,
    too_slow_cost=1.0,
    u_turn_cost=3.0,
    break_cost=19.0,
    break_cost_per_s=0.07,
    max_break_cost=30.0,
    off_map_cost=8.0,
    off_map_cost_per_s=0.05,
    jump_cost=0.0,
    beam_width=5.0,
    beam_width_m=math.inf,
    heuristic_weight=0.8,
    min_straight_stub_m=2.0,
)
