// HTTP and DOM functions. Text from a file or the server is never interpreted as HTML.

export const getElement = (id) => document.getElementById(id);

/** Parses integers of 16 or more digits as strings, so that 64-bit ids keep every digit. */
function parseJson(text) {
  const tokens = /"(?:[^"\\]|\\.)*"|[-\d][-+.\deE]*/g;
  return JSON.parse(text.replace(tokens, (token) => (/^-?\d{16,}$/.test(token) ? `"${token}"` : token)));
}

/** Omits any credentials in the page's own URL, which fetch rejects. */
export const resolveUrl = (path) => new URL(path, location.origin + location.pathname).href;

/** `request` has the options of `fetch`. Throws an Error with the server's message. */
export async function fetchJson(path, request) {
  const response = await fetch(resolveUrl(path), request);
  const text = await response.text();
  if (response.ok) return parseJson(text);
  throw new Error(text.startsWith("{") ? parseJson(text).message : `The server returned ${response.status}.`);
}

export function postJson(path, body, signal) {
  return fetchJson(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body), signal });
}

export function setStatus(id, text, isError = false) {
  getElement(id).textContent = text;
  getElement(id).classList.toggle("error", isError);
}

/** A row has `cells`, and optionally `line`: the CSS class of its route's colour. */
export function fillTable(id, rows) {
  const body = getElement(id).tBodies[0];
  body.replaceChildren();
  for (const { cells, line } of rows) {
    const row = body.insertRow();
    if (line) row.className = line;
    for (const cell of cells) row.insertCell().textContent = cell;
  }
  getElement(id).hidden = !rows.length;
}

export function fillList(id, sentences) {
  const items = sentences.map((textContent) => Object.assign(document.createElement("li"), { textContent }));
  getElement(id).replaceChildren(...items);
}

/**
 * Returns a handler that aborts its previous call, and renders null until `fetchResult(signal, ...args)` resolves.
 * The element `statusId` shows that it is busy, and any error.
 */
export function createUpdater(statusId, fetchResult, renderResult) {
  const section = getElement(statusId).closest("section");
  let controller;
  return async (...args) => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    renderResult(null);
    setStatus(statusId, "Working…");
    section.ariaBusy = true;
    try {
      const result = await fetchResult(signal, ...args);
      if (!signal.aborted) renderResult(result);
    } catch (error) {
      if (!signal.aborted) setStatus(statusId, error.message, true);
    }
    if (!signal.aborted) section.ariaBusy = false;
  };
}

export const getColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
export const formatKilometres = (metres) => `${(metres / 1000).toFixed(2)} km`;
export const formatNumber = (number) => number.toLocaleString("en");
export const formatCount = (count, singular, plural = `${singular}s`) => `${formatNumber(count)} ${count === 1 ? singular : plural}`;
