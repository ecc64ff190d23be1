import shlex
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from mobility import Matcher
from mobility.network.io import write_network
from mobility.pipelines.recover import recover_routes
from mobility.runtime.session import ComputeOptions
from tests.cluster.nodes import UNSHARE_MOUNTS_COMMAND

SCRIPT = """
mount -t tmpfs -o size=4m none disk
cp -r before/out disk
head -c 100k /dev/zero > disk/spare; cat /dev/zero > disk/filler 2> /dev/null; rm disk/spare
{recover} --gps many.parquet {options} > /dev/null
echo $?
cp -r disk after
"""


@pytest.mark.parametrize("options", ["", pytest.param("--workers 1", marks=pytest.mark.ray)])
def test_a_full_disk_is_reported_and_keeps_the_previous_output(
    tmp_path, head_only_directory, city, city_tables, options
):
    (tmp_path / "disk").mkdir()
    write_network(city, tmp_path / "network")
    pq.write_table(city_tables[1][:50], tmp_path / "few.parquet")
    pq.write_table(city_tables[1], tmp_path / "many.parquet")
    recover_routes(tmp_path / "few.parquet", Matcher(city), tmp_path / "before/out", ComputeOptions("local"))
    recover = shlex.join([sys.executable, "-m", "mobility", "routes", "recover", "--network=network", "--out=disk/out"])
    script = SCRIPT.format(recover=recover, options=options)
    result = subprocess.run([*UNSHARE_MOUNTS_COMMAND, "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "1\n", result.stderr
    assert "No space left" in result.stderr and "disk/out" in result.stderr and "Traceback" not in result.stderr
    before, after = (
        {path.name: path.read_bytes() for path in (tmp_path / name / "out").iterdir()} for name in ("before", "after")
    )
    assert before == after
    side_files = {name for name in before if name.startswith("_")}
    assert side_files == {"_files.json", "_map_conflicts.parquet", "_report.html", "_summary.json"}
    assert len(before) == len(side_files) + 1
