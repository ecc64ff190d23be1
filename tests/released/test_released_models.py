"""Models that releases trained on simulated data, with their inputs and predictions. Never regenerate them.

Releases 0.1.0 to 0.5.0 wrote format-1/ to format-5/. Format 5 changes only destination models, and its model has two
sequence networks. From format 2, the route model's network has forbidden turns and forbidden paths (restrictions via a
way). In format 3, it also has destination-only edges and a time zone. The format 2 destination model stores its
training users' history.
"""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from mobility import DestinationModel, RouteModel, read_network
from mobility.errors import ModelFormatError

RELEASED = Path(__file__).parent
MODEL_CLASSES = {"routes": RouteModel, "destinations": DestinationModel}
ROUTE_FORMAT_VERSIONS = (1, 2, 3, 4)
CURRENT_FORMAT_VERSION = 5


def read_format_version(model_directory):
    return json.loads((model_directory / "manifest.json").read_text())["format_version"]


def find_mid_road_u_turns(model, routes):
    """Which routes make a U-turn where two ways merely meet. Earlier releases allowed that."""
    network, turns = model.network, model.network.turns
    first_ids, second_ids = (network.edge_ids.take(edges[network.is_mid_road_u_turn]) for edges in turns[1:])
    u_turns = set(zip(first_ids.to_pylist(), second_ids.to_pylist(), strict=True))
    return routes["edges"].map(lambda edges: not u_turns.isdisjoint(pairwise(edges)))


@pytest.mark.parametrize(
    ("version", "kind", "inputs", "predictions", "options"),
    [
        (1, "routes", "queries", "predicted-routes", {}),
        (1, "destinations", "stays", "predicted-destinations", {}),
        (2, "routes", "queries", "predicted-routes", {}),
        (2, "routes", "node-queries", "predicted-node-routes", {}),
        (2, "destinations", "stays", "predicted-destinations", {"scores": True}),
        (3, "routes", "queries", "predicted-routes", {}),
        (3, "routes", "point-queries", "predicted-point-routes", {}),
        (3, "destinations", "stays", "predicted-destinations", {"scores": True}),
        (4, "routes", "queries", "predicted-routes", {}),
        (4, "routes", "point-queries", "predicted-point-routes", {}),
        (4, "destinations", "stays", "predicted-destinations", {"scores": True}),
        (5, "destinations", "stays", "predicted-destinations", {"scores": True}),
    ],
)
def test_predictions_are_unchanged_before_and_after_saving_in_the_current_format(
    tmp_path, version, kind, inputs, predictions, options
):
    fixtures = RELEASED / f"format-{version}"
    model_directory = shutil.copytree(fixtures / kind, tmp_path / kind)
    expected = pd.read_parquet(fixtures / f"{predictions}.parquet")
    for expected_version in (version, CURRENT_FORMAT_VERSION):
        assert read_format_version(model_directory) == expected_version
        model = MODEL_CLASSES[kind].load(model_directory)
        actual = model.predict(pq.read_table(fixtures / f"{inputs}.parquet"), **options).to_pandas()
        is_unchanged = ~find_mid_road_u_turns(model, expected) if kind == "routes" else expected.index >= 0
        assert is_unchanged.mean() > 0.9
        # Later releases may add columns.
        unchanged = actual.loc[is_unchanged, expected.columns]
        pd.testing.assert_frame_equal(unchanged, expected[is_unchanged], rtol=1e-4, atol=1e-6)
        model.save(model_directory)


def test_a_format_2_destination_model_uses_its_stored_user_history():
    fixtures = RELEASED / "format-2"
    model, stays = DestinationModel.load(fixtures / "destinations"), pq.read_table(fixtures / "stays.parquet")
    with_user, without_user = (
        model.predict(table, scores=True)["score_1"].to_numpy() for table in (stays, stays.drop_columns("user_id"))
    )
    # The first 10 trips belong to training users, and the last 5 to unknown users.
    assert (with_user != without_user).tolist() == [True] * 10 + [False] * 5


@pytest.mark.parametrize("version", ROUTE_FORMAT_VERSIONS)
def test_a_route_model_of_any_format_can_be_read_as_a_network(tmp_path, version):
    released = RELEASED / f"format-{version}" / "routes"
    model = RouteModel.load(released)
    model.save(tmp_path / "model")
    for model_directory in (released, tmp_path / "model"):
        network = read_network(model_directory)
        assert (network.nodes, network.edges) == (model.network.nodes, model.network.edges)
        assert ("forbidden_paths" in network.edges.column_names) == (version >= 2)


@pytest.mark.parametrize("kind", MODEL_CLASSES)
@pytest.mark.parametrize("corruption", ["truncated", "altered", "missing"])
@pytest.mark.parametrize("resave", [False, True], ids=["format-2", "current-format"])
def test_corruption_of_any_file_is_detected(tmp_path, kind, corruption, resave):
    model_class = MODEL_CLASSES[kind]
    model_directory = shutil.copytree(RELEASED / "format-2" / kind, tmp_path / "model")
    if resave:
        model_class.load(model_directory).save(model_directory)
    paths = [path for path in model_directory.rglob("*.*") if path.name != "_files.json"]
    assert len(paths) > 5
    for path in paths:
        content = path.read_bytes()
        # In the manifest, flipping this bit changes a setting and leaves the JSON valid.
        offset = content.index(b'"seed": 0') + 8 if path.suffix == ".json" else len(content) // 2
        altered = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        path.write_bytes(altered if corruption == "altered" else content[:offset])
        if corruption == "missing":
            path.unlink()
        with pytest.raises(ModelFormatError, match=path.name):
            model_class.load(model_directory)
        path.write_bytes(content)
