// Draws tiles of the road network, in a worker.

const TILE_SIZE = 256;
const SEGMENT_FIELD_COUNT = 5;
// Side streets, then main roads: the colour, and the width at zoom 15.
const LINE_STYLES = [["#cfcdc6", 1.8], ["#9aa0a8", 3.2]];

/** Each segment's ends on a Web Mercator square of side 1, and its index in LINE_STYLES. */
const segmentsPromise = fetch(new URL("../v1/network", location.href)).then(async (response) => {
  if (!response.ok) throw new Error(`The roads did not load: the server returned ${response.status}.`);
  return Float64Array.from(new Int32Array(await response.arrayBuffer()), (value, index) => {
    const field = index % SEGMENT_FIELD_COUNT;
    if (field === 4) return value;
    if (field % 2 === 0) return 0.5 + value / 360e6;
    return 0.5 - Math.asinh(Math.tan((value * Math.PI) / 180e6)) / (2 * Math.PI);
  });
});

function drawTile(segments, { x, y, z, pixelRatio }) {
  const size = Math.round(TILE_SIZE * pixelRatio);
  const canvas = new OffscreenCanvas(size, size);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const tilesPerSide = 2 ** z;
  const margin = 0.05;
  // Leaflet wraps tile numbers at the 180th meridian, and a network that crosses it does not.
  const left = x + tilesPerSide * Math.round(segments[0] - (x + 0.5) / tilesPerSide);
  context.lineCap = z > 13 ? "round" : "butt";
  LINE_STYLES.forEach(([colour, width], styleIndex) => {
    context.strokeStyle = colour;
    context.lineWidth = pixelRatio * width * 1.4 ** (z - 15);
    context.beginPath();
    for (let offset = 0; offset < segments.length; offset += SEGMENT_FIELD_COUNT) {
      if (segments[offset + 4] !== styleIndex) continue;
      const ax = segments[offset] * tilesPerSide - left;
      const bx = segments[offset + 2] * tilesPerSide - left;
      if (Math.max(ax, bx) < -margin || Math.min(ax, bx) > 1 + margin) continue;
      const ay = segments[offset + 1] * tilesPerSide - y;
      const by = segments[offset + 3] * tilesPerSide - y;
      if (Math.max(ay, by) < -margin || Math.min(ay, by) > 1 + margin) continue;
      context.moveTo(ax * size, ay * size);
      context.lineTo(bx * size, by * size);
    }
    context.stroke();
  });
  return canvas.transferToImageBitmap();
}

onmessage = async ({ data: tile }) => {
  try {
    const bitmap = drawTile(await segmentsPromise, tile);
    postMessage({ id: tile.id, bitmap }, [bitmap]);
  } catch (error) {
    postMessage({ error: error.message });
  }
};
