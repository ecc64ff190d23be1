// The panel that predicts a trip's next city.

import { createUpdater, fillTable, getElement, postJson, setStatus } from "./api.js";

const TOP_K = 4;
const UNKNOWN_CITY_NOTE = "The model does not know at least one of these cities, so the prediction cannot use it.";

export function initDestinationsPanel(examples) {
  const instructions = getElement("cities-note").textContent;

  async function fetchResult(signal) {
    const cities = getElement("cities").value.split(",").map((city) => city.trim()).filter(Boolean);
    if (!cities.length) throw new Error("Name at least one city.");
    const stays = cities.map((city_id) => ({ utrip_id: 1, city_id }));
    const { results, errors } = await postJson("v1/destinations", { stays, top: TOP_K, scores: true }, signal);
    if (errors) throw new Error(errors[0].message);
    return results[0];
  }

  function renderResult(trip) {
    const ranks = Array.from({ length: TOP_K }, (_, index) => index + 1).filter((rank) => trip?.[`city_id_${rank}`] != null);
    fillTable("cities-table", ranks.map((rank) => ({ cells: [trip[`city_id_${rank}`], trip[`score_${rank}`].toFixed(3)] })));
    const isUnknown = trip?.status === "unknown_city";
    setStatus("cities-note", isUnknown ? UNKNOWN_CITY_NOTE : instructions, isUnknown);
  }

  const update = createUpdater("cities-note", fetchResult, renderResult);
  getElement("cities").value = examples.slice(0, 2).join(", ");
  getElement("trip").onsubmit = (event) => {
    event.preventDefault();
    update();
  };
}
