"""`--closed-edges`"""

import pyarrow as pa

from mobility.errors import InputError
from mobility.network.edge_lookup import find_way_edges
from mobility.routes.model import RouteModel
from mobility.storage.locations import PathLike
from mobility.tables.columns import Kind
from mobility.tables.schemas import Schema
from mobility.tables.source import read_table

CLOSED_EDGES = Schema(
    "closed edges",
    {"edge_id": Kind.ID, "osm_way_id": Kind.ID},
    ((("edge_id",), ("osm_way_id",)),),
    fallback_aliases={"edge_id": ["edge", "closed_edges"], "osm_way_id": ["way_id", "way"]},
)


def apply_closed_edges(model: RouteModel, path: PathLike | None) -> RouteModel:
    """Closes each row's edge, or else its way. Raises InputError for one that the network lacks."""
    if path is None:
        return model
    table = read_table(path, CLOSED_EDGES)
    if "edge_id" in table.column_names:
        model = model.close_edges(table["edge_id"].drop_null())
        table = table.filter(table["edge_id"].is_null())
    if "osm_way_id" not in table.column_names or not len(way_ids := table["osm_way_id"].drop_null()):
        return model
    edges = find_way_edges(model.network, way_ids)
    if len(unknown := way_ids.filter(pa.array(edges.sizes == 0))):
        raise InputError(f"{path} has {len(unknown):,} way(s) that the network lacks, such as {unknown[0].as_py()!r}.")
    return model.close_edges(model.network.edge_ids.take(edges.values))
