"""The FastAPI application over real services, in this process."""

import time

import pytest

from tests.serving.api_requests import ID_OFFSET


@pytest.mark.parametrize(
    ("path", "endpoint", "status_code"),
    [
        ("/", "page", 200),
        ("/docs", "page", 200),
        ("/page/main.js", "page", 200),
        ("/page/", "page", 404),
        ("/openapi.json", "openapi", 200),
        ("/v1/network", "network", 200),
        ("/elsewhere", "unknown", 404),
    ],
)
def test_each_path_requires_the_token_and_is_counted(client, backend, path, endpoint, status_code):
    assert client.get(path, auth=("", "wrong")).status_code == 401
    assert client.get(path).status_code == status_code
    assert backend.recorded == [("access", 401), (endpoint, status_code)]


def test_error_names_the_option_that_a_request_can_declare(client):
    speeds = [{"edge_id": ID_OFFSET, "speed_kph": 12, "observed": int(time.time())}]
    response = client.post("/v1/traffic", json={"speeds": speeds})
    assert (response.status_code, response.json()["code"]) == (400, "InvalidValue")
    assert "--columns time=observed" in response.json()["message"]
    response = client.post("/v1/traffic?columns=time=observed", json={"speeds": speeds})
    assert response.json() == {"accepted": 1, "errors": []}
