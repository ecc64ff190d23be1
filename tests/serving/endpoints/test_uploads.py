"""Files sent to `/v1/recover`, against the command's reader."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mobility import Matcher
from tests.serving.api_requests import group_by_trip


def upload(client, content, query="", media_type="text/csv"):
    return client.post(f"/v1/recover?{query}", content=content, headers={"content-type": media_type}).json()


def test_file_is_read_as_the_command_reads_it(client, model, traces, tmp_path):
    lines = [f"{fix['trip_id']};{fix['time']};{fix['lon']:.6f};{fix['lat']:.6f}".replace(".", ",") for fix in traces]
    lines[3] = f"{traces[3]['trip_id']};{traces[3]['time']};east;40,0"
    (path := tmp_path / "taxis.csv").write_text("\n".join(["\ufefftaxi_id;time;lon;lat", *lines]))
    expected, fixes = Matcher(model).match_fixes(path)
    actual = upload(client, path.read_bytes(), "summary=true&fixes=true", "text/csv; charset=utf-8")
    for name in ("trip_id", "vehicle_id", "edges", "length_m"):
        assert [row[name] for row in actual["results"]] == expected[name].to_pylist()
    assert [fix["status"] for fix in actual["fixes"]] == fixes["status"].to_pylist()
    assert actual["summary"]["trips"]["recovered"] == len(group_by_trip(traces))
    assert (actual["bad_row_count"], actual["summary"]["fixes"]["dropped"]["bad_position"]) == (1, 1)
    assert [(error["index"], "'east'" in error["message"]) for error in actual["errors"]] == [(3, True)]


@pytest.mark.parametrize(
    ("content", "media_type", "cause"),
    [
        ("a,b\n1,2", "text/csv", "Its columns are: a, b"),
        ("", "text/csv", "The file"),
        ("lon,lat\n1,2", "application/gpx+xml", "The file is not a GPX file"),
        ('<!DOCTYPE gpx [<!ENTITY a "b">]><gpx/>', "application/gpx+xml", "no DOCTYPE"),
    ],
)
def test_unreadable_file_is_refused_without_the_servers_paths(client, content, media_type, cause):
    message = upload(client, content, media_type=media_type)["message"]
    assert cause in message
    assert "/tmp" not in message


def test_parquet_is_refused_whatever_its_media_type(client, traces, tmp_path):
    pq.write_table(pa.Table.from_pylist(traces), tmp_path / "gps")
    assert "Parquet" in upload(client, (tmp_path / "gps").read_bytes())["message"]
