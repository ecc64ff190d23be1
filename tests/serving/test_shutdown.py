"""Stops the shared server under load. This module is the last to use it, so it need not start again."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import numpy as np
import psutil
import pytest

from mobility.tables.json_rows import to_json
from tests.serving.api_requests import ID_OFFSET, build_queries, get_points, group_by_trip, sample_point_pairs
from tests.serving.servers import TIMEOUT_S, TOKEN, wait_until

pytestmark = pytest.mark.ray


def start_upload(server, path, body):
    """Sends all but the last byte. The server replies `100 Continue` when the application begins to read the body."""
    connection = socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S)
    headers = (
        f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {len(body) + 1}\r\nExpect: 100-continue"
    )
    connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    assert connection.recv(100).startswith(b"HTTP/1.1 100")
    connection.sendall(body)
    return connection


def finish_upload(connection):
    with connection, HTTPResponse(connection) as response:
        connection.sendall(b" ")
        response.begin()
        return response.status, len(response.read()) == int(response.getheader("content-length"))


def test_every_application_finishes_its_accepted_requests_and_refuses_new_ones(server, model, traces):
    documents = {
        "/v1/routes": {"queries": build_queries(sample_point_pairs(model.network, 3000)), "geometry": True},
        "/v1/recover": {"gps": traces},
        "/match/v1/car": {"coordinates": np.array(get_points(group_by_trip(traces)[0]))},
        "/v1/destinations": {"stays": [{"utrip_id": 1, "city_id": ID_OFFSET + 1}]},
    }
    descendants = server.list_descendants()
    uploads = [start_upload(server, path, to_json(document)) for path, document in documents.items()]
    server.process.send_signal(signal.SIGINT)
    for path in documents:
        wait_until(lambda path=path: server.http.post(path).status_code == 503, "the refusal of new requests")
    with ThreadPoolExecutor(len(uploads)) as executor:
        assert list(executor.map(finish_upload, uploads)) == [(200, True)] * len(uploads)
    assert server.process.wait(TIMEOUT_S) == 0
    assert "Abandoning" not in server.output
    assert not [each for each in psutil.wait_procs(descendants, 30)[1] if each.status() != psutil.STATUS_ZOMBIE]
