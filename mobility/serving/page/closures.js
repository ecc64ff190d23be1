// Roads that the user closes by clicking. They apply to this page's queries only, unlike the server's closures.

import { fetchJson, formatCount, getElement, setStatus } from "./api.js";

const CLICK_RADIUS_PX = 20;

export function initClosureControls(map, onChange) {
  // By the id of each road's first edge.
  const closedRoads = new Map();
  let serverNote = "";

  function renderNote() {
    const ownNote = closedRoads.size ? `You have closed ${formatCount(closedRoads.size, "road")}, on this page only. ` : "";
    setStatus("closure-note", ownNote + serverNote);
    getElement("reopen").hidden = !closedRoads.size;
  }

  function reopenRoad(key) {
    closedRoads.get(key).line.remove();
    closedRoads.delete(key);
  }

  async function toggleRoad(latlng) {
    const radiusM = map.distance(latlng, map.layerPointToLatLng(map.latLngToLayerPoint(latlng).add([CLICK_RADIUS_PX, 0])));
    const { lng, lat } = latlng.wrap();
    const { waypoints } = await fetchJson(`nearest/v1/any/${lng.toFixed(6)},${lat.toFixed(6)}?geometries=geojson`);
    const [{ edge_ids: edgeIds, geometry, distance }] = waypoints;
    if (distance > radiusM) throw new Error("There is no road at that point.");
    if (closedRoads.has(edgeIds[0])) {
      reopenRoad(edgeIds[0]);
    } else {
      const line = L.geoJSON(geometry, { style: { className: "closed", weight: 7 }, interactive: false }).addTo(map);
      closedRoads.set(edgeIds[0], { edgeIds, line });
    }
    renderNote();
    onChange();
  }

  async function showServerClosures() {
    const { closures } = await fetchJson("v1/traffic?speeds=false&geometry=true");
    const style = { className: "closed", weight: 4, dashArray: "6 8" };
    L.geoJSON(closures.map(({ geometry }) => geometry), { style, interactive: false }).addTo(map);
    if (closures.length) serverNote = `The server has ${formatCount(closures.length, "current or planned closure")}, shown dashed.`;
    renderNote();
  }

  const showError = (error) => setStatus("closure-note", error.message, true);
  map.on("click", ({ latlng }) => getElement("closing").checked && toggleRoad(latlng).catch(showError));
  getElement("reopen").onclick = () => {
    [...closedRoads.keys()].forEach(reopenRoad);
    renderNote();
    onChange();
  };
  showServerClosures().catch(showError);
  return () => [...closedRoads.values()].flatMap(({ edgeIds }) => edgeIds.map(String));
}
