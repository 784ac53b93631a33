// Selecting and deleting, with undo. Only the rows' states change, so the file is never touched.

/** @import { Matrix } from "../core/algebra.js" */
/** @import { StoredLayer } from "../core/layer.js" */
/** @import { Stage } from "./stage.js" */
import { multiply } from "../core/algebra.js";
import { moveCentres, showsAt } from "../core/clip.js";
import { centresOf, DELETED, GEOMETRY_WORDS, SELECTED } from "../core/packed.js";

/** The rows that a step changed, and the states that they do not have at present.
 * @typedef {{ layer: StoredLayer, rows: Uint32Array, states: Uint8Array, deletes: boolean }[]} Step */

/** @typedef {(x: number, y: number, z: number) => boolean} Region */

export class Edits {
  /** @type {Step[]} */
  done = [];
  /** @type {Step[]} */
  undone = [];
  /** @type {WeakMap<StoredLayer, number[]>} */
  #counts = new WeakMap();

  /** @param {Stage} stage */
  constructor(stage) {
    this.stage = stage;
    stage.addEventListener("change", () => {
      const isLive = (/** @type {Step} */ step) =>
        step.some(({ layer }) => stage.scene.stored.includes(layer));
      [this.done, this.undone] = [this.done.filter(isLive), this.undone.filter(isLive)];
    });
  }

  /** How many of the rows that a layer draws have a state. Edits reach the others too, so that an
   * elastic model stays clean at every size. @param {StoredLayer} layer @param {number} state */
  count(layer, state) {
    let count = this.#counts.get(layer)?.[state] ?? 0;
    if (count)
      for (let row = layer.count; row < layer.packed.count; row++)
        count -= Number(layer.states[row] === state);
    return count;
  }

  /** It stands for all that has been deleted of the layer. @param {StoredLayer} layer */
  lastDeletion(layer) {
    return this.done.findLast((step) => step.some((part) => part.layer === layer && part.deletes));
  }

  /** Of a clip, it takes what shows at the present time.
   * @param {Matrix} toRegion From the world. @param {Region} region @param {"set" | "add" | "remove"} how */
  select(toRegion, region, how) {
    const inside = how === "remove" ? 0 : SELECTED;
    this.#apply((layer) => {
      const { motion } = layer.packed;
      const isInside = testOf(layer, toRegion, region, centresNow(layer));
      return (state, row) => {
        const isHit = isInside(row) && (!motion || showsAt(motion, row, layer.time));
        return isHit ? inside : how === "set" ? 0 : state;
      };
    });
  }

  /** Returns false, and deletes nothing, where nothing would be left.
   * @param {Matrix} toBox From the world to the box that spans -1 to 1. */
  crop(toBox) {
    /** @type {Region} */
    const box = (x, y, z) => Math.max(Math.abs(x), Math.abs(y), Math.abs(z)) <= 1;
    const holdsSome = this.#visible.some((layer) => {
      const isInside = testOf(layer, toBox, box);
      return layer.states
        .subarray(0, layer.count)
        .some((state, row) => state !== DELETED && isInside(row));
    });
    if (!holdsSome) return false;
    this.#apply((layer) => {
      const isInside = testOf(layer, toBox, box);
      return (state, row) => (isInside(row) ? state : DELETED);
    });
    return true;
  }

  clearSelection() {
    this.#apply(() => () => 0);
  }

  invertSelection() {
    this.#apply(() => (state) => SELECTED - state);
  }

  deleteSelection() {
    this.#apply(() => (state) => (state ? DELETED : 0));
  }

  undo() {
    this.#swap(this.done.pop(), this.undone);
  }

  redo() {
    this.#swap(this.undone.pop(), this.done);
  }

  get #visible() {
    return this.stage.scene.stored.filter(({ visible }) => visible);
  }

  /** @param {(layer: StoredLayer) => (state: number, row: number) => number} ruleFor */
  #apply(ruleFor) {
    const step = this.#visible.flatMap((layer) => {
      const rule = ruleFor(layer);
      const [rows, states] = [
        new Uint32Array(layer.packed.count),
        new Uint8Array(layer.packed.count),
      ];
      let changed = 0;
      for (let row = 0; row < rows.length; row++) {
        const state = layer.states[row];
        states[changed] = state === DELETED ? state : rule(state, row);
        if (states[changed] !== state) rows[changed++] = row;
      }
      const part = { layer, rows: rows.slice(0, changed), states: states.slice(0, changed) };
      return changed ? [{ ...part, deletes: part.states.includes(DELETED) }] : [];
    });
    if (!step.length) return;
    this.undone = [];
    this.#swap(step, this.done);
  }

  /** @param {Step | undefined} step @param {Step[]} onto */
  #swap(step, onto) {
    if (!step) return;
    for (const { layer, rows, states } of step) {
      const counts = this.#counts.get(layer) ?? [layer.packed.count, 0, 0];
      for (let k = 0; k < rows.length; k++) {
        const before = layer.states[rows[k]];
        counts[before]--;
        counts[states[k]]++;
        layer.states[rows[k]] = states[k];
        states[k] = before;
      }
      this.#counts.set(layer, counts);
      layer.revision++;
    }
    onto.push(step);
    this.stage.changed();
  }
}

/** Whether a row's centre lies in a region.
 * @param {StoredLayer} layer @param {Matrix} toRegion @param {Region} region @returns {(row: number) => boolean} */
function testOf(layer, toRegion, region, centres = centresOf(layer.packed)) {
  const [m, stride] = [multiply(toRegion, layer.matrix), centres.length / layer.packed.count];
  return (row) => {
    const x = centres[row * stride];
    const y = centres[row * stride + 1];
    const z = centres[row * stride + 2];
    return region(
      m[0] * x + m[4] * y + m[8] * z + m[12],
      m[1] * x + m[5] * y + m[9] * z + m[13],
      m[2] * x + m[6] * y + m[10] * z + m[14],
    );
  };
}

/** @param {StoredLayer} layer */
function centresNow({ packed, time }) {
  const still = centresOf(packed);
  if (!packed.motion) return still;
  const centres = still.filter((_, at) => at % GEOMETRY_WORDS < 3);
  moveCentres(centres, packed.motion.rows, time, centres);
  return centres;
}
