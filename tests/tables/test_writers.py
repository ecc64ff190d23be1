import csv
import json

import geopandas as gpd
import pandas as pd
import pyarrow as pa
import pytest
import shapely

from mobility import InputError, RouteModel
from mobility.tables.schemas import ROUTES
from mobility.tables.source import read_table
from mobility.tables.writers import open_table_output

TABLE = pa.table({"trip_id": ["=1+1", "-5", 'é, "x"'], "edges": [["a b", "c"], [], ["007"]]})


def write(out, table=TABLE, inputs=()):
    with open_table_output(out, inputs) as output:
        output.write([table[:1], table[1:]], lambda rows: shapely.points([[1, 2]] * rows.num_rows))


@pytest.mark.parametrize("name", ["out", "out.parquet", "out.csv"])
def test_an_output_reads_back_the_same_and_a_rerun_replaces_it(tmp_path, name):
    write(tmp_path / name, pa.concat_tables([TABLE] * 2))
    write(tmp_path / name)
    assert read_table(tmp_path / name, ROUTES).to_pylist() == TABLE.to_pylist()
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_other_tools_read_the_outputs(tmp_path):
    for name in ("out", "out.csv", "out.geojson"):
        write(tmp_path / name)
    assert pd.read_parquet(tmp_path / "out")["trip_id"].tolist() == TABLE["trip_id"].to_pylist()
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["trip_id"] for row in rows[:2]] == ["'=1+1", "-5"]
    assert [json.loads(row["edges"]) for row in rows] == TABLE["edges"].to_pylist()
    features = json.loads((tmp_path / "out.geojson").read_text())["features"]
    assert [feature["properties"] for feature in features] == TABLE.to_pylist()
    assert features[0]["geometry"]["coordinates"] == [1, 2]


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_failed_run_leaves_the_previous_output(tmp_path, name):
    def failing():
        yield TABLE[:1]
        raise RuntimeError

    write(tmp_path / name)
    with pytest.raises(RuntimeError), open_table_output(tmp_path / name) as output:
        output.write(failing())
    assert read_table(tmp_path / name, ROUTES).num_rows == 3
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_neither_an_input_nor_someone_elses_file_is_ever_replaced(tmp_path):
    write(tmp_path / "out")
    with pytest.raises(InputError, match="would replace the input"):
        write(tmp_path / "out", inputs=[tmp_path / "out" / "*.parquet"])
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        write(tmp_path / "out")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_results_never_replace_a_model(tmp_path, route_model):
    route_model.save(tmp_path / "model")
    with pytest.raises(InputError, match="holds a model"):
        write(tmp_path / "model")
    assert RouteModel.load(tmp_path / "model").blend == route_model.blend


def test_a_finished_output_is_kept_elsewhere_if_its_place_was_taken_meanwhile(tmp_path):
    with pytest.raises(InputError, match=r"notes\.txt") as refusal, open_table_output(tmp_path / "out") as output:
        output.write([TABLE])
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "notes.txt").touch()
    assert read_table(str(refusal.value).split()[-1].rstrip("."), ROUTES).num_rows == 3


def test_side_files_of_an_earlier_run_do_not_outlive_it(tmp_path):
    for name in ("out", "out.csv"):
        with open_table_output(tmp_path / name) as output:
            output.write([TABLE])
            draft, final = output.get_side_file("bad_rows.csv")
            draft.write_text("row")
        assert final.read_bytes() == b"row"
        write(tmp_path / name)
        assert not final.is_file


def test_a_link_is_read_by_its_own_name_and_protects_its_target(tmp_path):
    write(tmp_path / "a.csv")
    (tmp_path / "a.csv").rename(tmp_path / "blob.parquet")
    (tmp_path / "link.csv").symlink_to("blob.parquet")
    assert read_table(tmp_path / "link.csv", ROUTES).num_rows == 3
    with pytest.raises(InputError, match="would replace the input"):
        write(tmp_path / "blob.parquet", inputs=[tmp_path / "link.csv"])


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_parquet_with_geometries_is_geoparquet(tmp_path, name):
    write(tmp_path / name)
    frame = gpd.read_parquet(tmp_path / name)
    assert (frame.crs.to_string(), frame.geometry[0].wkt) == ("OGC:CRS84", "POINT (1 2)")


def test_a_suffix_that_cannot_be_written_is_rejected(tmp_path):
    for name in ("out.gpkg", "out.csv.gz", "out.json"):
        with pytest.raises(InputError, match="Cannot write"):
            write(tmp_path / name)
    for name in ("run-0.5", "out.v2", "out.final/"):
        write(f"{tmp_path}/{name}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.final", "out.v2", "run-0.5"]


@pytest.mark.parametrize("pattern", ["", "*.csv", "**/*.csv"])
def test_an_output_inside_its_input_is_rejected(tmp_path, pattern):
    write(tmp_path / "in.csv")
    with pytest.raises(InputError, match="inside the input"):
        write(tmp_path / "out.csv", inputs=[tmp_path / pattern])
    write(tmp_path / "out.parquet", inputs=[tmp_path / "*.csv"])
