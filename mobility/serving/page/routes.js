// The panel that compares the most likely and the shortest route between two points.

import { createUpdater, fillList, fillTable, formatKilometres, getElement, postJson, setStatus } from "./api.js";
import { initClosureControls } from "./closures.js";
import { initDepartureControls } from "./departure.js";

const ROUTE_STYLES = [
  { prefer: "likeliest", label: "Most likely", line: "likely", weight: 7, opacity: 0.85 },
  { prefer: "shortest", label: "Shortest", line: "shortest", weight: 4, dashArray: "1 7" },
];
// A route that starts or ends further than this from its point is worth a sentence.
const MAX_UNMENTIONED_SNAP_M = 100;

const formatMinutes = (seconds) => (seconds / 60).toFixed(1);

function describeRoute(route, prediction) {
  const { duration_p10_s: p10, duration_p90_s: p90 } = prediction;
  const snapsM = { A: prediction.origin_snap_m, B: prediction.destination_snap_m };
  return [
    p90 == null ? "This model has no travel-time range." : `Eight in ten such trips take ${formatMinutes(p10)} to ${formatMinutes(p90)} min.`,
    route.legs[0].summary && `The most likely route is by ${route.legs[0].summary}.`,
    ...Object.entries(snapsM).map(
      ([name, metres]) => metres > MAX_UNMENTIONED_SNAP_M && `${name} is ${Math.round(metres)} m from the route, which the figures leave out.`,
    ),
  ].filter(Boolean);
}

export function initRoutesPanel(map, modelZone) {
  const markers = [];
  const lines = L.layerGroup().addTo(map);
  const instructions = getElement("route-note").textContent;

  async function fetchResult(signal) {
    if (markers.length < 2) return null;
    const coordinates = markers.map((marker) => marker.getLatLng().wrap()).map(({ lng, lat }) => [lng, lat]);
    const [time, closed_edges] = [getDeparture(), getClosedEdges()];
    const options = { coordinates, closed_edges, depart_at: time, overview: "full", geometries: "geojson", steps: true };
    const [[origin_lon, origin_lat], [destination_lon, destination_lat]] = coordinates;
    const queries = [{ origin_lon, origin_lat, destination_lon, destination_lat, time }];
    const responses = await Promise.all(ROUTE_STYLES.map(({ prefer }) => postJson("route/v1/any", { ...options, prefer }, signal)));
    const { results } = await postJson("v1/routes", { queries, closed_edges }, signal);
    return { routes: responses.map(({ routes }) => routes[0]), prediction: results[0] };
  }

  function renderResult(result) {
    lines.clearLayers();
    const rows = (result?.routes ?? []).map(({ geometry, distance, duration }, index) => {
      const { label, line, ...style } = ROUTE_STYLES[index];
      L.geoJSON(geometry, { style: { ...style, className: line }, interactive: false }).addTo(lines);
      return { line, cells: [label, formatKilometres(distance), `${formatMinutes(duration)} min`] };
    });
    fillTable("route-table", rows);
    fillList("route-details", result ? describeRoute(result.routes[0], result.prediction) : []);
    setStatus("route-note", instructions);
  }

  const update = createUpdater("route-note", fetchResult, renderResult);
  const getDeparture = initDepartureControls(modelZone, update);
  const getClosedEdges = initClosureControls(map, update);
  map.on("click", ({ latlng }) => {
    if (getElement("closing").checked) return;
    if (markers.length === 2) for (const marker of markers.splice(0)) marker.remove();
    const icon = L.divIcon({ className: "pin", html: "AB"[markers.length], iconSize: [24, 24] });
    markers.push(L.marker(latlng, { icon, draggable: true }).on("dragend", update).addTo(map));
    update();
  });
}
