// A tile layer of the road network. A worker renders the tiles, so a large city does not block the main thread.

import { resolveUrl } from "./api.js";

export function createRoadLayer(onError) {
  const worker = new Worker(resolveUrl("page/road_tiles.js"));
  const pendingTiles = new Map();
  let tileCount = 0;
  worker.onmessage = ({ data: { id, bitmap, error } }) => {
    if (error) return onError(error);
    pendingTiles.get(id)(bitmap);
    pendingTiles.delete(id);
  };
  const RoadLayer = L.GridLayer.extend({
    createTile({ x, y, z }, done) {
      const canvas = document.createElement("canvas");
      pendingTiles.set(++tileCount, (bitmap) => {
        [canvas.width, canvas.height] = [bitmap.width, bitmap.height];
        canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
        done(null, canvas);
      });
      worker.postMessage({ id: tileCount, x, y, z, pixelRatio: devicePixelRatio });
      return canvas;
    },
  });
  return new RoadLayer({ updateWhenZooming: false, maxZoom: 19 });
}
