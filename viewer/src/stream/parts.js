// The rows of a streamed scene's leaves, joined into parts that the renderers draw as they would
// any model. A part is small enough to upload again whenever one of its leaves changes level.

/** @import { Packed } from "../core/packed.js" */
import { StoredLayer } from "../core/layer.js";
import { GEOMETRY_WORDS, harmonicGroups } from "../core/packed.js";

const PART_ROWS = 1 << 17;

/** @param {Packed[]} pieces */
export const rowsIn = (pieces) => pieces.reduce((sum, { count }) => sum + count, 0);

/** One model, and the same pieces as views into it, so that no row is held twice.
 * @param {Packed[]} pieces */
export function join(pieces) {
  const count = rowsIn(pieces);
  const degree = pieces.reduce((most, piece) => Math.max(most, piece.degree), 0);
  const width = 4 * harmonicGroups(degree);
  const geometry = new Uint32Array(count * GEOMETRY_WORDS);
  const harmonics = new Uint32Array(count * width);
  let start = 0;
  const views = pieces.map((piece) => {
    const view = {
      ...piece,
      degree,
      geometry: geometry.subarray(start * GEOMETRY_WORDS, (start + piece.count) * GEOMETRY_WORDS),
      harmonics: harmonics.subarray(start * width, (start + piece.count) * width),
    };
    start += piece.count;
    view.geometry.set(piece.geometry);
    const own = 4 * harmonicGroups(piece.degree);
    if (own === width) view.harmonics.set(piece.harmonics);
    for (let row = 0; own < width && row < piece.count; row++)
      view.harmonics.set(piece.harmonics.subarray(row * own, (row + 1) * own), row * width);
    return view;
  });
  return { whole: { ...pieces[0], count, degree, geometry, harmonics }, views };
}

export class Parts {
  /** @type {StoredLayer[]} */
  layers = [];
  /** By the span of leaves that each holds. @type {Map<string, { layer: StoredLayer, views: Packed[] }>} */
  #spans = new Map();

  /** @param {string} name @param {Packed[]} pieces What each leaf shows. Change it, then `update`. */
  constructor(name, pieces) {
    this.name = name;
    this.pieces = pieces;
    this.update();
  }

  update() {
    const before = this.#spans;
    this.#spans = new Map();
    /** @param {number} from @param {number} to */
    const cover = (from, to) => {
      const pieces = this.pieces.slice(from, to);
      const rows = rowsIn(pieces);
      if (rows > PART_ROWS && pieces.length > 1) {
        cover(from, (from + to) >> 1);
        cover((from + to) >> 1, to);
        return;
      }
      let span = before.get(`${from} ${to}`);
      if (!span?.views.every((view, k) => view === pieces[k])) {
        const { whole, views } = join(pieces);
        span = { layer: Object.assign(new StoredLayer(this.name, whole), { isPart: true }), views };
        for (const [k, view] of views.entries()) this.pieces[from + k] = view;
      }
      this.#spans.set(`${from} ${to}`, span);
    };
    cover(0, this.pieces.length);
    this.layers = [...this.#spans.values()].map(({ layer }) => layer).filter(({ count }) => count);
  }
}
