import json

import geopandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from mobility import InputError, read_network


def make_line(*nodes):
    """Node 23 lies in column 2 and row 3 of a grid."""
    return shapely.LineString([(node // 10 / 1000, node % 10 / 1000) for node in nodes])


def make_segment(segment_id, nodes, road_class="primary", subtype="road", **properties):
    connectors = [{"connector_id": str(node), "at": index / (len(nodes) - 1)} for index, node in enumerate(nodes)]
    common = {"id": segment_id, "subtype": subtype, "class": road_class, "connectors": connectors}
    return common | properties | {"geometry": make_line(*nodes)}


def write_segments(path, segments):
    if path.suffix == ".geojson":
        features = [
            {
                "type": "Feature",
                "geometry": segment["geometry"].__geo_interface__,
                "properties": {name: value for name, value in segment.items() if name != "geometry"},
            }
            for segment in segments
        ]
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    else:
        rows = pa.array([segment | {"geometry": segment["geometry"].wkb} for segment in segments])
        geo = {"primary_column": "geometry", "columns": {"geometry": {"encoding": "WKB"}}}
        pq.write_table(pa.Table.from_struct_array(rows).replace_schema_metadata({"geo": json.dumps(geo)}), path)
    return path


def list_edge_ids(network):
    return network.edges["edge_id"].to_pylist()


@pytest.mark.parametrize("node_columns", [{}, {"u": [1, 2, 3, 4, 5], "v": [2, 3, 4, 5, 6]}])
@pytest.mark.parametrize(
    "columns",
    [
        {"highway": ["primary", "steps", None, None, "service"], "waterway": [None, None, "river", None, None]},
        {"fclass": ["primary", "steps", "river", "rail", "unknown"]},
        {"Type": ["Street", "Steps", "River", "Railway", "Avenue"]},
    ],
)
def test_steps_rails_and_rivers_are_not_roads(columns, node_columns):
    lines = [make_line(node, node + 10) for node in range(10, 60, 10)]
    layer = geopandas.GeoDataFrame(columns | node_columns | {"oneway": "yes"}, geometry=lines, crs=4326)
    network = read_network(layer)
    assert list_edge_ids(network) == [0, 4]
    assert sum(network.left_out.values()) == 3
    assert list_edge_ids(read_network(layer, profile="foot")) == [0, -5, 1, -1, 4, -4]


def test_closed_and_private_rows_keep_their_ids_but_carry_no_through_traffic():
    columns = {"highway": "service", "access": [None, "private", "no"], "taxi": [None, None, "yes"]}
    layer = geopandas.GeoDataFrame(columns, geometry=[make_line(node, node + 10) for node in (10, 20, 30)], crs=4326)
    for profile, expected in (("car", [False, True, True]), ("taxi", [False, True, False])):
        assert read_network(layer, profile=profile, directed=True).edges["destination_only"].to_pylist() == expected


@pytest.mark.parametrize("name", ["a.geojson", "a.parquet"])
def test_overture_rules_give_directions_access_speeds_and_restrictions(tmp_path, name):
    oneway = {"access_type": "denied", "when": {"heading": "backward"}}
    private = {"access_type": "allowed", "when": {"recognized": ["as_private"]}}
    no_cars = {"access_type": "denied", "when": {"mode": ["motor_vehicle"]}, "between": [0.6, 0.7]}
    at_night = {"access_type": "denied", "when": {"during": "22:00-06:00"}}
    no_left_turn = {
        "sequence": [{"connector_id": "21", "segment_id": "b"}],
        "final_heading": "forward",
        "when": {"heading": "forward"},
    }
    path = write_segments(
        tmp_path / name,
        [
            make_segment(
                "a",
                [11, 21, 31],
                names={"primary": "High St"},
                access_restrictions=[at_night],
                speed_limits=[{"max_speed": {"value": 30, "unit": "mph"}, "between": [0.0, 0.5]}],
                prohibited_transitions=[no_left_turn],
            ),
            make_segment("b", [21, 22, 23], access_restrictions=[no_cars]),
            make_segment("c", [22, 32], access_restrictions=[oneway, private]),
            make_segment("d", [31, 32], "steps"),
            make_segment("e", [11, 13], "standard_gauge", "rail"),
        ],
    )
    network = read_network(path)
    edges = {edge["edge_id"]: edge for edge in network.edges.to_pylist()}
    assert list(edges) == ["a_1", "-a_1", "a_2", "-a_2", "b_1", "-b_1", "c"]
    assert [edge_id for edge_id, edge in edges.items() if edge["destination_only"]] == ["c"]
    assert {edge_id: edge["forbidden_turns"] for edge_id, edge in edges.items() if edge["forbidden_turns"]} == {
        "a_1": ["b_1"]
    }
    assert (edges["-a_1"]["name"], round(edges["-a_1"]["speed_kph"]), edges["a_2"]["speed_kph"]) == (
        "High St",
        48,
        None,
    )
    assert sum(network.left_out.values()) == 3
    on_foot = read_network(path, profile="foot")
    assert {"b_2", "-c", "d"} <= set(list_edge_ids(on_foot))
    assert on_foot.profile == "foot"


def test_a_malformed_overture_rule_is_rejected(tmp_path):
    path = write_segments(tmp_path / "a.geojson", [make_segment("a", [11, 21], access_restrictions=[{"type": "no"}])])
    with pytest.raises(InputError, match=r"Overture's schema .*access_type"):
        read_network(path)
