"""Recovers routes from GPS fixes, in this process."""

import os
from typing import cast

import numpy as np
import pyarrow as pa

import mobility
from mobility.kernels.arrays import IntArray
from mobility.kernels.scratch import ThreadLocal
from mobility.matching.diagnostics.confidence import LEARNED_COEFFICIENTS, NETWORK_COEFFICIENTS, compute_confidence
from mobility.matching.graph.costs import compute_learned_costs, compute_network_costs
from mobility.matching.graph.links import build_links
from mobility.matching.graph.priors import RoutePriors
from mobility.matching.graph.search_graph import build_search_graph
from mobility.matching.hmm.batch import match_traces
from mobility.matching.hmm.search import create_workspace
from mobility.matching.preprocessing.trips import build_traces
from mobility.matching.results import Recovery
from mobility.matching.settings import LEARNED_WEIGHTS, NETWORK_WEIGHTS, RecoverySettings
from mobility.network.graph import Network
from mobility.network.profiles import PROFILES
from mobility.storage.locations import Location, PathLike
from mobility.storage.model_format import is_model_directory
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.schemas import GPS


class Matcher:
    """A hidden Markov map matcher. Given a route model, it also uses the model's learned costs.

    A trip's result does not depend on the other trips in the table. Threads may share one matcher, and so may the
    processes that get it from Ray's object store: its arrays are read-only, and are pickled with it.
    """

    def __init__(
        self, roads: Network | mobility.RouteModel | PathLike, settings: RecoverySettings | None = None
    ) -> None:
        """`roads` is a route model or its path, a network, or anything that `read_network` accepts."""
        self.settings = settings or RecoverySettings()
        self.restricted_network, model = _load_roads(roads)
        self.network = self.restricted_network.unrestricted
        self.max_speed_mps = (self.settings.max_speed_kph or PROFILES[self.network.profile].max_speed_kph) / 3.6
        links = build_links(self.network)
        if model is None:
            costs = compute_network_costs(self.network, links)
            self._weights, self._confidence_coefficients = NETWORK_WEIGHTS, NETWORK_COEFFICIENTS
        else:
            costs = compute_learned_costs(RoutePriors.from_model(model), links)
            self._weights, self._confidence_coefficients = LEARNED_WEIGHTS, LEARNED_COEFFICIENTS
        self._graph = build_search_graph(self.restricted_network, links, costs)
        self._workspaces = ThreadLocal(create_workspace, self._graph)

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Everything that the results depend on. It is bitwise equal in every process."""
        network = self.restricted_network
        return network.nodes, network.edges, self._graph, self._weights, self._confidence_coefficients, self.settings

    def match(self, gps: TableSource) -> pa.Table:
        """Returns the routes of a GPS table, data frame or path, in the order in which the ids first appear.

        Raises InputError if it is not a GPS table, and CoordinateError if the fixes are offset or in another area.
        """
        return self._recover_checked(gps).build_route_table()

    def match_fixes(self, gps: TableSource) -> tuple[pa.Table, pa.Table]:
        """As `match`, and also returns a row for each fix: its edge and snapped position, or why it was dropped."""
        recovery = self._recover_checked(gps)
        return recovery.build_route_table(), recovery.build_fix_table()

    def recover(self, gps: pa.Table, expansion_budget: IntArray | None = None) -> Recovery:
        """Matches a conformed table that holds every fix of its trips or vehicles. Does not check the coordinates.

        The search adds its link expansions to `expansion_budget[0]`, and stops once that exceeds `expansion_budget[1]`,
        which another thread may lower. The result is then invalid.
        """
        workspace = self._workspaces.get()
        workspace = workspace if expansion_budget is None else workspace._replace(expansion_budget=expansion_budget)
        traces = build_traces(gps, self.network.projection, self.settings, self.max_speed_mps)
        noise_m, max_speed_mps = float(self.settings.noise_m or np.nan), self.max_speed_mps
        matches = match_traces(self._graph, workspace, self._weights, traces, noise_m, max_speed_mps)
        confidence = compute_confidence(matches.parts, self._confidence_coefficients)
        return Recovery(self.network, gps, traces, matches, confidence)

    def _recover_checked(self, gps: TableSource) -> Recovery:
        recovery = self.recover(conform_table(gps, GPS))
        recovery.check_coordinates("The GPS table")
        return recovery


def _load_roads(roads: Network | mobility.RouteModel | PathLike) -> tuple[Network, mobility.RouteModel | None]:
    if isinstance(roads, Network):
        return roads, None
    if isinstance(roads, str | os.PathLike | Location) and is_model_directory(roads):
        roads = mobility.RouteModel.load(roads)
    # `isinstance` would import the route model's modules for users who have no model.
    if hasattr(roads, "turn_costs"):
        model = cast("mobility.RouteModel", roads)
        return model.network, model
    return mobility.read_network(roads), None
