// WebGL2 has no compute shaders, so its Gaussians are sorted here, in a worker.

import { moveCentres } from "../core/clip.js";

/**
 * @typedef {object} SortedLayer
 * @property {number} id
 * @property {Float32Array} [centres] Sent only the first time.
 * @property {Uint32Array} [motion] A clip's, likewise.
 * @property {number} time
 * @property {number} count
 * @property {number} firstSlot
 * @property {number[]} depth Camera z is its dot product with (x, y, z, 1).
 */

export class DepthSorter {
  /** Each layer as it was first sent. @type {Map<number, SortedLayer>} */
  #first = new Map();

  /** The slots from far to near. @param {{ layers: SortedLayer[] }} input */
  sort({ layers }) {
    this.#first = new Map(
      layers.map((layer) => [
        layer.id,
        layer.centres ? layer : (this.#first.get(layer.id) ?? layer),
      ]),
    );
    const total = layers.reduce((sum, { count }) => sum + count, 0);
    const depths = new Float32Array(total);
    let [keys, order] = [new Uint32Array(depths.buffer), new Uint32Array(total)];
    let at = total;
    for (const {
      id,
      count,
      firstSlot,
      time,
      depth: [x, y, z, w],
    } of layers) {
      const { centres: still = new Float32Array(), motion } = this.#first.get(id) ?? {};
      const centres = motion ? new Float32Array(still.length) : still;
      if (motion) moveCentres(still, motion, time, centres);
      // Backwards, so that of two equal depths the earlier row is drawn last, in front.
      for (let row = 0; row < count; row++) {
        depths[--at] =
          x * centres[3 * row] + y * centres[3 * row + 1] + z * centres[3 * row + 2] + w;
        if (!(keys[at] >>> 31)) keys[at] ^= 0x7fffffff;
        order[at] = firstSlot + row;
      }
    }
    let [nextKeys, nextOrder] = [new Uint32Array(total), new Uint32Array(total)];
    for (const shift of [0, 11, 22]) {
      const places = new Uint32Array(2049);
      for (let k = 0; k < total; k++) places[((keys[k] >>> shift) & 2047) + 1]++;
      for (let digit = 1; digit < 2048; digit++) places[digit] += places[digit - 1];
      for (let k = 0; k < total; k++) {
        const place = places[(keys[k] >>> shift) & 2047]++;
        nextKeys[place] = keys[k];
        nextOrder[place] = order[k];
      }
      [keys, nextKeys, order, nextOrder] = [nextKeys, keys, nextOrder, order];
    }
    return { order };
  }
}
