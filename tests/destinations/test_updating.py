import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import mobility
from mobility.cli.main import app
from mobility.destinations.updating import restore_examples
from mobility.errors import InputError
from tests.destinations.factories import build_stays


def list_trips(examples):
    trips = examples.groupby("utrip_id")
    return sorted((tuple(trip["city_id"]), tuple(trip["checkin_day"])) for _, trip in trips)


def test_stored_trips_are_restored_with_their_dates(default_model, training_stays):
    expected = training_stays.append_column("checkin_day", training_stays["checkin"].cast(pa.int32()))
    assert list_trips(pa.concat_tables(restore_examples(default_model)).to_pandas()) == list_trips(expected.to_pandas())


def test_an_update_learns_new_cities_and_keeps_its_accuracy(default_model, test_stays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    default_model.save("model")
    # The new stays also have text ids, a new country, and columns that the model was trained without.
    frame = build_stays(*[["5", "Atlantis", "Lemuria"]] * 40).to_pandas()
    frame = frame.assign(checkin=pd.Timestamp("2018-01-01") + pd.to_timedelta(frame.index, "D"), lon=1.0, lat=2.0)
    frame.assign(hotel_country=np.where(frame["city_id"] == "5", None, "Ocean")).to_parquet("new.parquet")
    arguments = ["destinations", "update", "model", "--stays", "new.parquet", "--out", "updated"]
    CliRunner().invoke(app, arguments, catch_exceptions=False)

    updated, query = mobility.DestinationModel.load("updated"), build_stays(["5", "Atlantis"])
    assert default_model.predict(query)["status"].to_pylist() == ["unknown_city"]
    assert updated.predict(query, 1).to_pylist() == [{"utrip_id": 0, "city_id_1": "Lemuria", "status": "ok"}]
    before, after = (
        mobility.evaluate_destination_model(each, test_stays, targets="all")["methods"]
        for each in (default_model, updated)
    )
    assert all(
        after[name]["hit_rate_at_4"] > before[name]["hit_rate_at_4"] - 3 for name in ("model", "emde", "sequence")
    )
    manifest = json.loads(Path("updated/manifest.json").read_text())
    assert manifest["stays"] == default_model.metadata["stays"] + 120
    provenance = manifest["provenance"]
    assert (provenance["data_start"][:4], provenance["data_end"][:10], provenance["update_count"]) == (
        "2016",
        "2018-04-30",
        1,
    )
    with pytest.raises(mobility.InputError, match="already learned"):
        mobility.update_destination_model(updated, "new.parquet")


def test_the_paper_model_can_be_updated(paper_model):
    updated = mobility.update_destination_model(paper_model, build_stays([5, 901]), settings={"replay": 0.02})
    assert updated.city_ids.to_pylist() == [*paper_model.city_ids.to_pylist(), 901]
    assert updated.predict(build_stays([901]))["status"].to_pylist() == ["ok"]


def test_a_model_of_an_earlier_format_must_be_trained_again():
    fixtures = Path(__file__).parents[1] / "released" / "format-3"
    model = mobility.DestinationModel.load(fixtures / "destinations")
    with pytest.raises(InputError, match="destinations train` once more"):
        mobility.update_destination_model(model, pq.read_table(fixtures / "stays.parquet"))
