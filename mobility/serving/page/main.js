import { fetchJson, getElement, setStatus } from "./api.js";
import { initDestinationsPanel } from "./destinations.js";
import { initRecoveryPanel } from "./recovery.js";
import { createRoadLayer } from "./roads.js";
import { initRoutesPanel } from "./routes.js";

const OSM_CREDIT = '<a href="https://www.openstreetmap.org/copyright" rel="noreferrer">OpenStreetMap</a> contributors';

try {
  const { routes, destinations, limits } = await fetchJson("v1/models");
  const sizes = [];
  if (routes) {
    for (const id of ["map", "routes", "recovery"]) getElement(id).hidden = false;
    const [west, south, east, north] = routes.bounds;
    const map = L.map("map", { maxZoom: 19, zoomSnap: 0.25, doubleClickZoom: false });
    map.fitBounds([[south, west], [north, east]]);
    map.attributionControl.setPrefix(false).addAttribution(routes.has_osm_ids ? `© ${OSM_CREDIT}` : `Roads from OpenStreetMap are © ${OSM_CREDIT}`);
    L.control.scale({ imperial: false }).addTo(map);
    createRoadLayer((message) => setStatus("about", message, true)).addTo(map);
    initRoutesPanel(map, routes.time_zone);
    initRecoveryPanel(map, limits);
    sizes.push(`${routes.edges.toLocaleString("en")} road edges`);
  }
  if (destinations) {
    getElement("destinations").hidden = false;
    initDestinationsPanel(destinations.popular_cities);
    sizes.push(`${destinations.cities.toLocaleString("en")} cities`);
  }
  setStatus("about", sizes.join(", "));
} catch (error) {
  setStatus("about", error.message, true);
}
