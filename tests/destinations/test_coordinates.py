"""Stays with coordinates, categories and times of day."""

import h3
import numpy as np
import pandas as pd
import pytest

import mobility
from mobility.errors import InputError
from tests.destinations.factories import QUICK_SETTINGS

CENTRES = np.array(
    [h3.cell_to_latlng(cell)[::-1] for cell in sorted(h3.grid_disk(h3.latlng_to_cell(41.15, -8.6, 8), 3))]
)
CELLS = np.array([h3.latlng_to_cell(lat, lon, 8) for lon, lat in CENTRES])


def simulate_commuters(user_count, seed):
    """Each user has 16 trips from a random location: at 8:00 to their office, or at 18:00 to their home."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(user_count):
        office, home = rng.choice(len(CENTRES), 2, replace=False)
        for day, is_evening in enumerate(rng.random(16) < 0.5):
            time = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day, hours=8 + 10 * is_evening + rng.random())
            for minutes, index in ((0, rng.integers(len(CENTRES))), (20, home if is_evening else office)):
                checkin, category = time + pd.Timedelta(minutes=minutes), f"category {index % 3}"
                rows.append((16 * user + day, f"{seed}-{user}", int(index) + 1, checkin, *CENTRES[index], category))
    return pd.DataFrame(rows, columns=["utrip_id", "user_id", "city_id", "checkin", "lon", "lat", "category"])


@pytest.fixture(scope="module")
def venue_model():
    return mobility.train_destination_model(simulate_commuters(150, 0), settings=QUICK_SETTINGS)


@pytest.fixture(scope="module")
def new_users():
    return simulate_commuters(20, 1)


def test_the_time_of_day_selects_between_a_users_usual_locations(venue_model, new_users):
    queries = new_users[new_users["utrip_id"] % 16 >= 8]
    metrics = mobility.evaluate_destination_model(venue_model, queries, history=new_users)
    # Visit counts alone would be right half of the time.
    assert metrics["methods"]["no_history"]["hit_rate_at_1"] < 15 < 80 < metrics["methods"]["model"]["hit_rate_at_1"]
    assert metrics["gains"]["history_informed"]["hit_rate_at_1"] > 65


def test_predictions_have_coordinates_and_categories(venue_model, new_users, tmp_path):
    venue_model.save(tmp_path / "model")
    predictions = mobility.DestinationModel.load(tmp_path / "model").predict(new_users[:10], 40).to_pandas()
    indices = predictions["city_id_2"] - 1
    np.testing.assert_allclose(predictions[["lon_2", "lat_2"]], CENTRES[indices], atol=2e-5)
    assert predictions["category_2"].tolist() == [f"category {index % 3}" for index in indices]
    assert predictions[["city_id_40", "lon_40", "category_40"]].isna().all(axis=None)


def test_the_targets_location_is_never_used(venue_model, new_users):
    queries = new_users[:40].assign(city_id=lambda frame: frame["city_id"].where(frame.index % 2 == 0))
    concealed = queries.assign(
        **{name: queries[name].where(queries.index % 2 == 0) for name in ("lon", "lat", "category")}
    )
    assert venue_model.predict(queries, scores=True) == venue_model.predict(concealed, scores=True)


def test_a_trip_of_coordinates_uses_the_nearest_cities(venue_model, new_users):
    queries = new_users[:10].drop(columns="city_id")
    assert venue_model.predict(queries, scores=True) == venue_model.predict(new_users[:10], scores=True)
    assert set(venue_model.predict(queries.assign(lat=60.0))["status"].to_pylist()) == {"unknown_city"}


def test_stays_without_city_ids_are_binned_into_cells(new_users):
    rng, frame = np.random.default_rng(0), new_users[["utrip_id", "lon", "lat"]][:80].copy()
    frame.iloc[1::2, 1:] = CENTRES[5]
    frame[["lon", "lat"]] += rng.uniform(-0.001, 0.001, (len(frame), 2))
    model = mobility.train_destination_model(frame, settings=QUICK_SETTINGS)
    assert set(model.city_ids.to_pylist()) == {CELLS[5], *CELLS[new_users["city_id"][:80:2] - 1]}
    (row,) = model.predict(frame[:1], 1).to_pylist()
    assert (row["city_id_1"], row["status"]) == (CELLS[5], "ok")
    assert (row["lon_1"], row["lat_1"]) == pytest.approx(CENTRES[5], abs=1e-6)
    assert mobility.evaluate_destination_model(model, frame)["methods"]["model"]["hit_rate_at_1"] > 90


def test_unusable_coordinates_are_refused(default_model, venue_model, new_users):
    with pytest.raises(InputError, match="trained without `lon` and `lat`"):
        default_model.predict(new_users.drop(columns="city_id"))
    with pytest.raises(InputError, match="lat"):
        venue_model.predict(new_users.assign(lat=91.0))
