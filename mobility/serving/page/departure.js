// The controls that select a departure time on a local clock.

import { getElement } from "./api.js";

const DAY_MS = 86_400_000;

/** The zone's UTC offset at `date`, such as "+08:00". */
function getUtcOffset(timeZone, date) {
  const parts = new Intl.DateTimeFormat("en", { timeZone, timeZoneName: "longOffset" }).formatToParts(date);
  return parts.find(({ type }) => type === "timeZoneName").value.slice("GMT".length) || "+00:00";
}

/**
 * Returns a function that gives the selected time in ISO 8601, or undefined for now.
 * `modelZone` is null for a model of zoneless times, which are local already.
 */
export function initDepartureControls(modelZone, onChange) {
  const [day, hour, zone] = ["day", "hour", "zone"].map(getElement);
  // A model that was trained on UTC times does not know its city's zone.
  const defaultZone = modelZone && modelZone !== "UTC" ? modelZone : Intl.DateTimeFormat().resolvedOptions().timeZone;
  zone.append(...[...new Set([defaultZone, "UTC", ...Intl.supportedValuesOf("timeZone")])].map((name) => new Option(name)));
  zone.hidden = !modelZone;

  /** Its UTC fields are those of the local clock. */
  const getLocalNow = () => new Date(Date.now() - Date.parse(`1970-01-01T00:00${getUtcOffset(zone.value, new Date())}`));

  function renderHour() {
    if (day.value === "") hour.value = getLocalNow().getUTCHours();
    getElement("hour-text").textContent = `${hour.value.padStart(2, "0")}:00`;
  }
  day.onchange = zone.onchange = () => {
    renderHour();
    onChange();
  };
  hour.oninput = () => {
    day.value ||= getLocalNow().getUTCDay();
    day.onchange();
  };
  renderHour();

  return () => {
    if (day.value === "") return undefined;
    // The next such day after today, so that the time is never in the past.
    const now = getLocalNow();
    const date = new Date(now.getTime() + (((Number(day.value) - now.getUTCDay() + 6) % 7) + 1) * DAY_MS);
    date.setUTCHours(Number(hour.value), 0, 0, 0);
    return date.toISOString().slice(0, 19) + (modelZone ? getUtcOffset(zone.value, date) : "");
  };
}
