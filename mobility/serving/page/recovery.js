// The panel that recovers and scores the routes in an uploaded file. The server reads the file.

import {
  createUpdater, fetchJson, fillList, fillTable, formatCount, formatKilometres, formatNumber, getColor, getElement, postJson, setStatus,
} from "./api.js";
import { describeRecovery, describeStatus } from "./recovery_summary.js";

const MAX_MARKERS = 3000;
const MAX_TABLE_ROWS = 20;
const SCORED_COLUMNS = ["start_time", "start_offset_m", "end_offset_m", "origin_lon", "origin_lat", "destination_lon", "destination_lat"];

/** Adds `detour_score` to the rows. Returns a sentence if there are no scores. */
async function addDetourScores(rows, signal) {
  if (!rows.length) return null;
  const routes = rows.map((row) => ({
    ...Object.fromEntries(SCORED_COLUMNS.map((name) => [name, row[name]])),
    edges: row.edges.map(String),
  }));
  try {
    const { results } = await postJson("v1/score", { routes }, signal);
    results.forEach(({ detour_score }, index) => Object.assign(rows[index], { detour_score }));
    return results.some(({ detour_score }) => detour_score != null) ? null : "The model gives these routes no detour score.";
  } catch (error) {
    return `There are no detour scores. ${error.message}`;
  }
}

function buildTableRow({ trip_id, part, status, length_m, confidence, detour_score }, index, rows) {
  if (status !== "ok") return { cells: [`${trip_id}: ${describeStatus(status)}`, "–", "–", "–"] };
  const name = part || rows[index + 1]?.part ? `${trip_id}, part ${part + 1}` : trip_id;
  return { line: "recovered", cells: [name, formatKilometres(length_m), `${Math.round(100 * confidence)}%`, detour_score?.toFixed(0) ?? "–"] };
}

export function initRecoveryPanel(map, limits) {
  const layers = L.layerGroup().addTo(map);
  const renderer = L.canvas();
  let latestFile;

  async function fetchResult(signal, file) {
    latestFile = file;
    if (file.size > limits.body_bytes) {
      throw new Error(`The file exceeds the limit of ${formatNumber(limits.body_bytes)} bytes. Use \`mobility routes recover\`.`);
    }
    const options = getElement("trace-options").value.trim().replaceAll("+", "%2B");
    const query = new URLSearchParams(`${options}&geometry=true&summary=true&fixes=true`);
    const headers = { "content-type": /\.gpx$/i.test(file.name) ? "application/gpx+xml" : "text/csv" };
    const response = await fetchJson(`v1/recover?${query}`, { method: "POST", headers, body: file, signal });
    const scoreNote = await addDetourScores(response.results.slice(0, MAX_TABLE_ROWS).filter(({ status }) => status === "ok"), signal);
    return { ...response, scoreNote, fileName: file.name };
  }

  function drawRecovery(routes, fixes) {
    const style = { color: getColor("recovered"), weight: 6, opacity: 0.85, renderer };
    const lines = L.geoJSON(routes.map(({ geometry }) => geometry), { style, interactive: false }).addTo(layers);
    for (const { lat, lon, status } of fixes.filter(({ lat, lon }) => lat != null && lon != null)) {
      const fillColor = status === "matched" ? "#1c2530" : getColor("closed");
      L.circleMarker([lat, lon], { radius: 3.5, color: "white", weight: 1, fillColor, fillOpacity: 1, interactive: false, renderer }).addTo(layers);
    }
    if (routes.length && !map.getBounds().contains(lines.getBounds())) map.fitBounds(lines.getBounds().pad(0.1));
  }

  function renderResult(response) {
    layers.clearLayers();
    fillTable("trace-table", response?.results.map(buildTableRow).slice(0, MAX_TABLE_ROWS) ?? []);
    if (!response) return fillList("trace-details", []);
    const { results, fixes, summary, scoreNote, fileName } = response;
    const stride = Math.ceil(fixes.length / MAX_MARKERS);
    drawRecovery(results.filter(({ status }) => status === "ok"), fixes.filter((_, index) => index % stride === 0));
    const notes = [
      scoreNote,
      results.length > MAX_TABLE_ROWS && `The table shows the first ${MAX_TABLE_ROWS} of ${formatNumber(results.length)} rows.`,
      stride > 1 && `The map shows one fix in ${stride}.`,
    ];
    fillList("trace-details", [...describeRecovery(response), ...notes.filter(Boolean)]);
    const counts = `${formatNumber(summary.trips.recovered)} of ${formatCount(summary.trips.in, "trip")}`;
    setStatus("trace-note", `${fileName}: recovered ${counts} from ${formatCount(summary.fixes.in, "fix", "fixes")}.`, !summary.trips.recovered);
  }

  const update = createUpdater("trace-note", fetchResult, renderResult);
  getElement("choose-trace").onclick = () => getElement("trace").click();
  getElement("trace").onchange = ({ target }) => {
    if (target.files.length) update(target.files[0]);
    // Otherwise choosing the same file again would fire no event.
    target.value = "";
  };
  getElement("trace-form").onsubmit = (event) => {
    event.preventDefault();
    if (latestFile) update(latestFile);
  };
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    update(event.dataTransfer.files[0]);
  };
}
