"""The page, the API docs and Leaflet Routing Machine, in Chromium."""

import shutil
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest
from playwright.sync_api import expect, sync_playwright

import mobility
from tests.serving.api_requests import (
    ID_OFFSET,
    INJECTED_HTML,
    build_osrm_request,
    group_by_trip,
    sample_point_pairs,
    send_request,
)
from tests.serving.servers import TIMEOUT_S, TOKEN

pytestmark = [pytest.mark.ray, pytest.mark.browser]
SET_VALUE_SCRIPT = "(input, value) => { input.value = value; input.oninput(); }"
_CHROMIUM_ARGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_S / 5)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_ARGS)


@pytest.fixture
def page(browser, server):
    """Fails a test whose page throws, runs injected markup, or requests anything from another host."""
    page = browser.new_page(
        http_credentials={"username": "", "password": TOKEN}, viewport={"width": 1100, "height": 760}
    )
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    expect(page.locator("#about")).to_contain_text("road edges")
    yield page
    assert (errors, page.evaluate("window.hacked")) == ([], None)
    assert [item for item in urls if not item.startswith((server.url, "data:", "blob:"))] == []
    page.close()


def read_table_cells(page, table):
    expect(page.locator(table)).to_be_visible()
    return [row.split("\t") for row in page.locator(f"{table} tbody tr").all_inner_texts()]


def drop_file(page, name, text):
    files = (
        "([name, text]) => { const files = new DataTransfer(); files.items.add(new File([text], name)); return files; }"
    )
    page.dispatch_event("#map", "drop", {"dataTransfer": page.evaluate_handle(files, [name, text])})


def test_the_roads_are_drawn(page):
    expect(page.locator("canvas.leaflet-tile-loaded")).to_have_count(page.locator("canvas.leaflet-tile").count())
    get_coverage_script = """tiles => tiles.map(tile => {
        const context = new OffscreenCanvas(256, 256).getContext("2d");
        context.drawImage(tile, 0, 0);
        return context.getImageData(0, 0, 256, 256).data.filter((value, at) => at % 4 == 3 && value).length / 256 ** 2;
    })"""
    assert 0.03 < max(page.locator("canvas.leaflet-tile").evaluate_all(get_coverage_script)) < 0.5


def wait_for_routes(page, action):
    """Returns the request's body and the prediction that `action` leads to."""
    with page.expect_response("**/v1/routes") as response_info:
        action()
    expect(page.locator("#routes")).to_have_attribute("aria-busy", "false")
    return response_info.value.request.post_data_json, response_info.value.json()["results"][0]


def click_two_points(page):
    page.mouse.click(560, 560)
    return wait_for_routes(page, lambda: page.mouse.click(930, 200))[1]


def test_two_clicks_give_both_routes_and_the_local_hour_changes_them(page):
    prediction = click_two_points(page)
    likely, shortest = read_table_cells(page, "#route-table")
    assert likely[:2] == ["Most likely", f"{prediction['length_m'] / 1000:.2f} km"]
    assert float(shortest[1].split()[0]) <= float(likely[1].split()[0])
    expect(page.locator("path.likely, path.shortest")).to_have_count(2)
    expect(page.locator("#route-details")).to_contain_text(INJECTED_HTML)
    p10, p90 = (prediction[f"duration_{name}_s"] / 60 for name in ("p10", "p90"))
    expect(page.locator("#route-details")).to_contain_text(f"take {p10:.1f} to {p90:.1f} min")

    wait_for_routes(page, lambda: page.select_option("#zone", "Asia/Tokyo"))
    wait_for_routes(page, lambda: page.select_option("#day", "2"))
    durations_s = []
    for hour in (12, 17):
        request, prediction = wait_for_routes(page, partial(page.locator("#hour").evaluate, SET_VALUE_SCRIPT, hour))
        departure = datetime.fromisoformat(request["queries"][0]["time"])
        assert (departure.isoweekday(), departure.hour, departure.utcoffset()) == (2, hour, timedelta(hours=9))
        durations_s.append(prediction["duration_s"])
        assert float(read_table_cells(page, "#route-table")[0][2].split()[0]) == pytest.approx(
            durations_s[-1] / 60, abs=0.06
        )
    assert durations_s[0] != durations_s[1]


def test_a_clicked_road_is_closed_on_this_page_only(page, server):
    before = click_two_points(page)
    page.check("#closing")
    get_position_script = """path => {
        const { x, y } = path.getPointAtLength(0.47 * path.getTotalLength()).matrixTransform(path.getScreenCTM());
        return [x, y];
    }"""
    position = page.locator("path.likely").evaluate(get_position_script)
    request, after = wait_for_routes(page, lambda: page.mouse.click(*position))
    closed_ids = set(map(int, request["closed_edges"]))
    assert closed_ids & set(before["edges"]) and closed_ids.isdisjoint(after["edges"])
    expect(page.locator("path.closed")).to_have_count(1)
    assert server.get_models()["closures"] == 0
    assert wait_for_routes(page, lambda: page.click("#reopen"))[1] == before


def test_a_dropped_file_is_read_recovered_and_scored_by_the_server(page, model, traces, tmp_path):
    trips, names = group_by_trip(traces)[:2], [str(ID_OFFSET), f'{INJECTED_HTML}; "x"']
    lines = [
        f""""{name.replace('"', '""')}";{fix["time"]};{fix["lat"]};{fix["lon"]}"""
        for name, trip in zip(names, trips, strict=True)
        for fix in trip
    ]
    text = "\r\n".join(["\ufeffTaxi ID;time;Latitude;Longitude", *lines, ""])
    (tmp_path / "trips.csv").write_text(text)
    expected = mobility.Matcher(model).match(tmp_path / "trips.csv")
    expected_cells = [
        [row["trip_id"], f"{row['length_m'] / 1000:.2f} km", f"{row['confidence']:.0%}", pytest.approx(score, abs=0.51)]
        for row, score in zip(expected.to_pylist(), model.score(expected)["detour_score"].to_pylist(), strict=True)
    ]
    drop_file(page, "trips.csv", text)
    assert [[*row[:3], float(row[3])] for row in read_table_cells(page, "#trace-table")] == expected_cells

    drop_file(page, "notes.csv", "a,b\n1,2")
    expect(page.locator("#trace-note.error")).to_contain_text("Its columns are: a, b")
    expect(page.locator("#trace-table")).to_be_hidden()

    points = "".join(
        f'<trkpt lat="{fix["lat"]}" lon="{fix["lon"]}">'
        f"<time>{datetime.fromtimestamp(fix['time'], UTC).isoformat()}</time></trkpt>"
        for fix in trips[0]
    )
    drop_file(
        page, "trip.gpx", f'<gpx xmlns="http://www.topografix.com/GPX/1/1"><trk><trkseg>{points}</trkseg></trk></gpx>'
    )
    assert [row[:2] for row in read_table_cells(page, "#trace-table")] == [["trace", expected_cells[0][1]]]


def test_omissions_are_stated_and_the_same_file_can_be_chosen_again(page, traces, tmp_path):
    first, second = group_by_trip(traces)[:2]
    fixes = [fix | {"trip_id": copy} for copy in range(21) for fix in first]
    fixes += [fix | {"trip_id": 0, "time": fix["time"] + 10**7} for fix in second]
    fixes += [first[0] | {"trip_id": "single"}, first[0] | {"trip_id": 1, "lon": "east"}]
    (path := tmp_path / "trips.csv").write_text(
        "\n".join(["trip_id,time,lon,lat", *(",".join(map(str, fix.values())) for fix in fixes)])
    )
    page.set_input_files("#trace", path)
    expect(page.locator("#trace-note")).to_have_text(f"trips.csv: recovered 21 of 22 trips from {len(fixes)} fixes.")
    for sentence in (
        f"1 row could not be read. Row {len(fixes)}: `lon`: 'east'",
        "1 trip failed: 1 with too few fixes.",
        "fixes were dropped: 1 without a valid position",
        "1 trip is in parts",
        "The table shows the first 20 of 23 rows.",
    ):
        expect(page.locator("#trace-details")).to_contain_text(sentence)
    assert [row[0] for row in read_table_cells(page, "#trace-table")[:3]] == ["0, part 1", "0, part 2", "1"]

    held_requests = []
    page.route("**/v1/recover?*", lambda route: held_requests.append(route))
    assert page.input_value("#trace") == ""
    with page.expect_request("**/v1/recover?*"):
        page.set_input_files("#trace", path)
    expect(page.locator("#trace-note")).to_have_text("Working…")
    expect(page.locator("#trace-table")).to_be_hidden()
    expect(page.locator(".leaflet-control-attribution")).to_contain_text("© OpenStreetMap contributors")


def test_destination_ids_keep_every_digit(page, destination_model):
    cities = list(map(int, page.input_value("#cities").split(",")))
    page.click("#trip button")
    (expected,) = destination_model.predict(pa.table({"utrip_id": [1] * len(cities), "city_id": cities})).to_pylist()
    assert [row[0] for row in read_table_cells(page, "#cities-table")] == [
        str(expected[f"city_id_{rank}"]) for rank in range(1, 5)
    ]


def test_api_docs_load_offline(page):
    page.click("text=API docs")
    expect(page.locator(".opblock-summary-path", has_text="/v1/recover")).to_be_visible()


def test_leaflet_routing_machine(page, routes, model):
    pairs = sample_point_pairs(model.network, 20)
    pair = next(
        pair
        for pair in pairs
        if len(send_request(routes, build_osrm_request("route", pair, "alternatives=true")).get("routes", ())) == 2
    )
    page.evaluate(Path(__file__).with_name("vendor").joinpath("leaflet-routing-machine.min.js").read_text() + ";0")
    control = """points => new Promise((resolve, reject) => {
        const map = L.map(document.body.appendChild(document.createElement("div"))).setView([40, -30], 14);
        const router = L.Routing.osrmv1({ serviceUrl: `${location.origin}/route/v1` });
        const waypoints = points.map(([lon, lat]) => L.latLng(lat, lon));
        L.Routing.control({ router, waypoints, createMarker: () => null })
            .on("routesfound", ({ routes }) => resolve(routes.map(route => ({
                metres: route.summary.totalDistance,
                end: route.coordinates.at(-1),
                texts: route.instructions.map(instruction => instruction.text),
            }))))
            .on("routingerror", ({ error }) => reject(error.message))
            .addTo(map);
    })"""
    for points in (pair, [*pair, pair[0]]):
        actual = page.evaluate(control, [list(point) for point in points])
        expected = send_request(routes, build_osrm_request("route", points, "alternatives=true"))["routes"]
        assert [route["metres"] for route in actual] == [route["distance"] for route in expected]
        assert (actual[0]["end"]["lng"], actual[0]["end"]["lat"]) == pytest.approx(points[-1], abs=2e-5)
        assert actual[0]["texts"][0].startswith("Head ")
        assert actual[0]["texts"][-1].startswith("You have arrived")
