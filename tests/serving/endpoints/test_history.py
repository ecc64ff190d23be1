"""A server uses the history in a request, and no other."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mobility import DestinationModel
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.http.arrow_codec import write_stream
from mobility.serving.settings import RequestLimits
from tests.serving.api_requests import build_arrow_request, build_json_request, send_batch, send_request

RELEASED = Path(__file__).parents[2] / "released" / "format-2"


@pytest.fixture(scope="module")
def query_and_history(stays):
    """The first stay of one trip, and other trips as its user's history."""
    rows = stays[:60].select(["utrip_id", "city_id"]).to_pylist()
    query = [{**rows[0], "user_id": "a", "checkin": "2030-01-01"}]
    history = [{**row, "user_id": "a", "checkin": f"2020-01-{day:02}"} for day, row in enumerate(rows[-8:], 1)]
    return query, history


def test_stored_history_of_an_old_model_is_not_served():
    model, stays = DestinationModel.load(RELEASED / "destinations"), pq.read_table(RELEASED / "stays.parquet")
    anonymous = stays.drop_columns("user_id")
    assert model.predict(stays, scores=True) != model.predict(anonymous, scores=True)
    service = ModelService.create("destinations", prepare_model(model), "1", RequestLimits())
    with_user, without_user = (
        send_request(service, build_arrow_request("destinations", table, "scores=true")) for table in (stays, anonymous)
    )
    assert with_user == without_user


def test_history_applies_to_its_own_request_only(destinations, destination_model, query_and_history):
    query, history = query_and_history
    query_table, history_table = map(pa.Table.from_pylist, query_and_history)
    personal = destination_model.predict(query_table, scores=True, history=history_table)
    anonymous = destination_model.predict(query_table, scores=True)
    assert personal != anonymous
    arrow_request = build_arrow_request("destinations", query_table, "scores=true")
    with_history, without_history, as_arrow = send_batch(
        destinations,
        build_json_request("destinations", stays=query, history=history, scores=True),
        build_json_request("destinations", stays=query, scores=True),
        arrow_request._replace(body=arrow_request.body + write_stream(history_table)),
    )
    assert with_history["results"] == personal.to_pylist()
    assert without_history["results"] == anonymous.to_pylist()
    assert as_arrow == personal


@pytest.mark.parametrize(
    ("history", "code", "cause"),
    [
        ({}, "InvalidBody", "`history` must be a list"),
        ([{"utrip_id": 1, "city_id": 1, "user_id": "a", "checkin": "?"}], "InvalidValue", "Item 0 of `history`"),
        ([{"utrip_id": 1, "city_id": 1}], "InvalidValue", "user_id"),
        ([{}] * (RequestLimits().stays + 1), "TooBig", "`history`"),
    ],
)
def test_invalid_history_is_rejected(destinations, query_and_history, history, code, cause):
    actual = send_request(destinations, build_json_request("destinations", stays=query_and_history[0], history=history))
    assert actual["code"] == code
    assert cause in actual["message"]
