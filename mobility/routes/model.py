"""A trained route model. It needs neither torch nor Ray."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, make_read_only
from mobility.kernels.lazy import Lazy
from mobility.kernels.scratch import ThreadLocal
from mobility.network.edge_lookup import EdgeIdList, find_listed_edges
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes
from mobility.network.shortest_paths.hierarchy import ContractionHierarchy
from mobility.routes.calibration import Calibration, calibrate_log_probs
from mobility.routes.conditions import RoadConditions
from mobility.routes.costs import Costs
from mobility.routes.detours.scoring import score_routes
from mobility.routes.matrix.builder import TravelMatrix
from mobility.routes.matrix.index import MatrixIndex, build_matrix_index
from mobility.routes.matrix.tables import Departure, compute_matrix
from mobility.routes.queries import POINT_COLUMNS, check_query_coordinates, resolve_queries
from mobility.routes.results import SearchResult, build_route_table
from mobility.routes.search.algorithms import MAX_STATES, SearchOutcome, search_routes
from mobility.routes.search.candidates import (
    DEFAULT_ENDPOINT_WEIGHTS,
    Candidates,
    EdgeStatistics,
    EndpointWeights,
    Snapper,
    compute_edge_statistics,
)
from mobility.routes.search.mlp import InferenceWeights
from mobility.routes.search.pair_costs import create_pair_workspace
from mobility.routes.search.scoring import Blend, ScoringWorkspace, TurnScorer, build_turn_scorer
from mobility.routes.search.selection import QueryEndpoints, SelectionProblem
from mobility.routes.search.shortest import ShortestPathRouter
from mobility.routes.search.workspaces import DijkstraWorkspace, create_workspaces
from mobility.routes.serialization import flatten_components, get_component_types, restore_components
from mobility.routes.settings import SearchMethod
from mobility.routes.training.state import TrainableState
from mobility.routes.travel_time.duration_model import DurationModel
from mobility.routes.travel_time.durations import Durations, estimate_durations
from mobility.routes.travel_time.edge_times import TravelTimes, compute_hour_of_week
from mobility.routes.travel_time.local_time import align_times, convert_to_local_time
from mobility.routes.travel_time.observations import observe_traffic
from mobility.routes.travel_time.traffic import Traffic
from mobility.routes.usage import Usage
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.locations import Location, PathLike
from mobility.storage.model_format import ModelFiles
from mobility.tables.columns import get_floats
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.schemas import QUERIES, Schema
from mobility.tables.time_zones import get_time_zone

_MODEL_KIND = "routes"
_USUAL_CONDITIONS = RoadConditions()
_SEARCH_METHODS = get_args(SearchMethod)


class _SearchIndex(NamedTuple):
    scorer: TurnScorer
    edge_statistics: EdgeStatistics
    workspaces: ThreadLocal[tuple[ScoringWorkspace, DijkstraWorkspace]]
    matrix_index: Lazy[MatrixIndex]


@dataclass(frozen=True, eq=False, repr=False)
class RouteModel:
    """Predicts the most likely routes on the network that it was trained on. It is thread-safe."""

    network: Network
    weights: InferenceWeights
    costs: Costs
    hierarchy: ContractionHierarchy
    traffic: Traffic
    travel_times: TravelTimes
    usage: Usage
    blend: Blend
    # Settings, the data's fingerprint, the loss curve and metrics.
    manifest: dict[str, Any] = field(default_factory=dict)
    endpoint_weights: EndpointWeights = DEFAULT_ENDPOINT_WEIGHTS
    # None before model format 4. `duration_model` is also None if no training trip had a duration.
    duration_model: DurationModel | None = None
    calibration: Calibration | None = None
    # None in models of formats 1 to 3, which cannot be updated.
    trainable_state: TrainableState | None = None
    conditions: RoadConditions = field(default=_USUAL_CONDITIONS, metadata={"stored": False})

    def __post_init__(self) -> None:
        for name in get_component_types(RouteModel):
            object.__setattr__(self, name, make_read_only(getattr(self, name)))

    def __getstate__(self) -> dict[str, Any]:
        """Includes the derived arrays, so that processes which get a model from Ray's object store share them."""
        network = self.network
        _ = network.large_component_index, network.incoming_edges, network.variants, network.is_terminal_copy
        return {**vars(self), "_index": self._index, "shortest_paths": self.shortest_paths}

    def replace_components(self, **components: object) -> RouteModel:
        """A model that shares this one's search index, so `components` must not be among that index's inputs."""
        model = replace(self, **cast(dict[str, Any], components))
        vars(model).update(_index=self._index, shortest_paths=self.shortest_paths, query_schema=self.query_schema)
        return model

    def close_edges(self, edge_ids: EdgeIdList | None) -> RouteModel:
        """A model whose routes avoid these edges too. Raises InputError for an id that the network lacks."""
        if edge_ids is None or not len(rows := find_listed_edges(self.network, edge_ids, "closed_edges")):
            return self
        return self.replace_components(conditions=self.conditions.close_edges(self.network, rows))

    @classmethod
    def load(cls, path: PathLike | Location) -> RouteModel:
        """Raises InputError if `path` is not a complete, unaltered route model."""
        files = ModelFiles.read(path, _MODEL_KIND)
        return cls(
            network=Network(
                files.tables["network/nodes"], files.tables["network/edges"], str(Location.from_path(path))
            ),
            blend=Blend(files.manifest["blend"]["network"], files.manifest["blend"]["costs"]),
            manifest=files.manifest,
            **restore_components(cls, files.arrays),
        )

    def save(self, path: PathLike | Location) -> None:
        """Raises InputError if `path` holds files that Mobility did not write."""
        with publish_directory(path) as staging_directory:
            self.write_files(staging_directory)

    def write_files(self, directory: Path) -> None:
        """Fills an empty local directory."""
        ModelFiles(
            {**self.manifest, "kind": _MODEL_KIND, "blend": {"network": self.blend.network, "costs": self.blend.costs}},
            flatten_components(self),
            {"network/nodes": self.network.nodes, "network/edges": self.network.edges},
        ).write(directory)

    def observe(self, routes: TableSource) -> RouteModel:
        """A model under which each departure sees those of the timed `routes` that were known before it."""
        return observe_traffic(self, routes)

    def score(self, routes: TableSource) -> pa.Table:
        """One row for each driven route, in order: its likelihood, its expected duration and its detour score."""
        return score_routes(self, routes)

    def predict(
        self,
        queries: TableSource,
        *,
        search: SearchMethod = "exact",
        closed_edges: EdgeIdList | None = None,
        observations: TableSource | None = None,
    ) -> pa.Table:
        """One row for each query of an Arrow table, a pandas frame or a path, in order.

        A query without a route gets a `status` that says why. Raises InputError if the table is not one of queries,
        and CoordinateError if its points are swapped, offset or outside the network's area.
        """
        queries = conform_table(queries, self.query_schema)
        model = self if observations is None else self.observe(observations)
        routes = model.close_edges(closed_edges)._predict_conformed(queries, search)
        check_query_coordinates(self.network, queries, routes)
        return routes

    def compute_matrix(
        self,
        origins: TableSource,
        destinations: TableSource | None = None,
        time: Departure | None = None,
        *,
        closed_edges: EdgeIdList | None = None,
    ) -> TravelMatrix:
        """The median duration and the length from each origin to each destination, which default to the origins.

        Both are tables of `lon` and `lat`. Raises InputError and CoordinateError as `predict` does.
        """
        return compute_matrix(self.close_edges(closed_edges), origins, destinations, time)

    def predict_unchecked(self, queries: TableSource, *, search: SearchMethod = "exact") -> pa.Table:
        """`predict` without the coordinate checks, for a caller that runs them on other groups of queries."""
        return self._predict_conformed(conform_table(queries, self.query_schema), search)

    def _predict_conformed(self, queries: pa.Table, search: SearchMethod) -> pa.Table:
        if search not in _SEARCH_METHODS:
            raise InputError(f"Invalid search {search!r}: expected 'exact' or 'greedy'.")
        time_s = self.align_times(get_floats(queries, "time"), get_time_zone(queries.schema, "time"))
        resolved = resolve_queries(self.snapper, queries)
        local_s = convert_to_local_time(time_s, self.manifest.get("time_zone"))
        traffic = self.traffic.get_vectors(local_s)
        result, _ = self.select_and_search(resolved.origins, resolved.destinations, traffic, search=search)
        for snapper in () if POINT_COLUMNS.isdisjoint(queries.schema.names) else self.fallback_snappers:
            failed = np.flatnonzero(~resolved.is_final & (result.outcomes == SearchOutcome.UNREACHABLE.value))
            if len(failed):
                retry = resolve_queries(snapper, queries.take(failed))
                retried, _ = self.select_and_search(retry.origins, retry.destinations, traffic[failed], search=search)
                result = result.replace_rows(failed, retried)
        durations = estimate_durations(self, result.routes, local_s, result.log_probs)
        durations = Durations(*self.conditions.adjust_durations_s(np.array(durations), result.routes, self.edge_time_s))
        result = result._replace(log_probs=calibrate_log_probs(self, result.routes.edges, result.log_probs))
        return build_route_table(self.network, queries["query_id"], resolved, result, durations, search)

    def search(
        self,
        origins: Candidates,
        destinations: Candidates,
        time_s: FloatArray,
        *,
        search: SearchMethod = "exact",
        blend: Blend | None = None,
        max_states: int = MAX_STATES,
    ) -> SearchResult:
        """The routes of `select_and_search`, for departure times."""
        traffic = self.get_traffic_vectors(time_s)
        result, _ = self.select_and_search(
            origins, destinations, traffic, search=search, blend=blend, max_states=max_states
        )
        return result

    def select_and_search(
        self,
        origins: Candidates,
        destinations: Candidates,
        traffic: FloatArray,
        *,
        continuity: IntArray | None = None,
        search: SearchMethod = "exact",
        blend: Blend | None = None,
        max_states: int = MAX_STATES,
    ) -> tuple[SearchResult, QueryEndpoints]:
        """Routes of edge indices between each query's cheapest pair of candidates, under `blend` if it is given.

        `traffic` has a vector for each query, and `continuity` a `Continuity`.
        """
        network, query_count = self.network, len(origins.offsets) - 1
        order: IntArray = np.arange(query_count)
        if continuity is None:
            continuity = np.zeros(query_count, np.int8)
            # Queries to one destination share its potentials, and those to nearby ones share the processor's cache.
            order = network.spatial_ranks[np.append(destinations.edges, 0)[destinations.offsets[:-1]]].argsort()
        graph = self.costs.edges, network.variants, network.is_terminal_copy
        endpoints = QueryEndpoints.allocate(query_count)
        offsets, edges, log_probs, outcomes = search_routes(
            self.scorer if blend is None else self.scorer._replace(blend=blend),
            *self.workspaces,
            create_pair_workspace(np.diff(origins.offsets).max(initial=0)),
            SelectionProblem(origins, destinations, continuity, *graph, self.endpoint_weights.route),
            self.conditions.penalties,
            traffic,
            order,
            search == "greedy",
            max_states,
            endpoints,
        )
        end_fractions = np.where(outcomes == SearchOutcome.NOT_ARRIVED.value, 1.0, endpoints.end_fractions)
        has_route = outcomes != SearchOutcome.UNREACHABLE.value
        result = SearchResult(
            PartialRoutes(Ragged(offsets, edges), endpoints.start_fractions, end_fractions),
            log_probs,
            outcomes,
            np.append(origins.snap_m, np.nan)[np.where(has_route, endpoints.origin_candidates, -1)],
            np.append(destinations.snap_m, np.nan)[np.where(has_route, endpoints.destination_candidates, -1)],
        )
        return result, endpoints

    def align_times(self, time_s: FloatArray, time_zone: str | None) -> FloatArray:
        """Times from a column in `time_zone`, or None for a zoneless one, as the other methods take them."""
        # A model without the entry has no times, or is of format 1 or 2 and counted zoneless times as UTC.
        return align_times(time_s, time_zone, self.manifest["time_zone"]) if "time_zone" in self.manifest else time_s

    def get_traffic_vectors(self, time_s: FloatArray) -> FloatArray:
        return self.traffic.get_vectors(convert_to_local_time(time_s, self.manifest.get("time_zone")))

    def compute_time_factors(self, time_s: FloatArray) -> FloatArray:
        """What `edge_time_s` is multiplied by at each departure time."""
        return self.travel_times.hour_factor[
            compute_hour_of_week(convert_to_local_time(time_s, self.manifest.get("time_zone")))
        ]

    def compute_durations_s(self, routes: PartialRoutes, time_s: FloatArray) -> FloatArray:
        usual_s = estimate_durations(
            self, routes, convert_to_local_time(time_s, self.manifest.get("time_zone"))
        ).median_s
        return self.conditions.adjust_durations_s(usual_s, routes, self.edge_time_s)

    def compute_traversal_durations_s(self, routes: PartialRoutes, time_s: FloatArray) -> FloatArray:
        """`compute_durations_s`, divided among the items of `routes.edges.values`."""
        return self.conditions.split_durations_s(self.compute_durations_s(routes, time_s), routes, self.edge_time_s)

    @property
    def turn_costs(self) -> FloatArray:
        return self.costs.turns

    @property
    def edge_time_s(self) -> FloatArray:
        return self.travel_times.edge_s

    @property
    def scorer(self) -> TurnScorer:
        return self._index.scorer

    @property
    def snapper(self) -> Snapper:
        return Snapper(self.network, self._index.edge_statistics, self.endpoint_weights)

    @property
    def fallback_snappers(self) -> list[Snapper]:
        """For points whose candidates give no route: those of open edges, and then those of large components."""
        snapper = self.snapper._replace(penalties=self.conditions.penalties)
        return [snapper] * bool(len(snapper.penalties)) + [snapper._replace(large_components_only=True)]

    @property
    def workspaces(self) -> tuple[ScoringWorkspace, DijkstraWorkspace]:
        """The calling thread's scratch space."""
        return self._index.workspaces.get()

    @property
    def matrix_index(self) -> MatrixIndex:
        """Built on first use, and then shared with the models of `replace_components` and with pickled copies."""
        return self._index.matrix_index.get()

    @cached_property
    def query_schema(self) -> Schema:
        """`QUERIES`, under which a marker such as `NA` is an id if the network has that id."""
        return QUERIES.with_known_ids(self.network.node_ids, self.network.edge_ids.row_index)

    @cached_property
    def shortest_paths(self) -> ShortestPathRouter:
        return ShortestPathRouter(self.network)

    @cached_property
    def _index(self) -> _SearchIndex:
        scorer = build_turn_scorer(self.network, self.weights, self.costs.turns, self.hierarchy, self.blend)
        statistics = make_read_only(compute_edge_statistics(self.network, self.usage, self.costs.edges))
        matrix_index = Lazy(build_matrix_index, self.network, self.hierarchy, scorer.search_costs, self.edge_time_s)
        return _SearchIndex(scorer, statistics, ThreadLocal(create_workspaces, scorer), matrix_index)
