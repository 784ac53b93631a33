// Adjusting the first rows of an elastic model to a count, as splatkit/core/elastic.py does.

/** @import { Packed } from "./packed.js" */
import { clamp } from "./algebra.js";
import { fromHalf, GEOMETRY_WORDS, harmonicGroups, LOG_SCALE_RANGE, toHalf } from "./packed.js";

/**
 * It fades in as the count falls from `upper` to `length`.
 * @typedef {{ upper: number, length: number, changes: Float32Array<ArrayBuffer> }} Level
 */

export const WIDTH = 13;
const [SCALES, TURN, OPACITY, COLOR] = [3, 6, 9, 10];
const LARGEST_LOGIT = 3;

/** Rewrites a model's rows in place, from a copy of those that any level changes. */
export class Resizer {
  /** @param {Packed} packed @param {Level[]} levels */
  constructor(packed, levels) {
    this.packed = packed;
    this.levels = levels;
    this.rows = Math.min(levels[0]?.length ?? 0, packed.count);
    this.geometry = packed.geometry.slice(0, this.rows * GEOMETRY_WORDS);
    this.harmonics = packed.harmonics.slice(0, this.rows * 4 * harmonicGroups(packed.degree));
  }

  /** Returns how many rows it rewrote, from the first. @param {number} count */
  adjustTo(count) {
    const { packed, levels } = this;
    const rows = Math.min(this.rows, count);
    const halvesPerRow = 8 * harmonicGroups(packed.degree);
    packed.geometry.set(this.geometry.subarray(0, rows * GEOMETRY_WORDS));
    packed.harmonics.set(this.harmonics.subarray(0, (rows * halvesPerRow) / 2));
    const weights = levels.map(({ upper, length }) => {
      if (count >= upper || !length) return 0;
      return count <= length ? 1 : Math.log(upper / count) / Math.log(upper / length);
    });
    if (!weights[0]) return rows;

    const floats = new Float32Array(packed.geometry.buffer);
    const codes = new Uint16Array(packed.geometry.buffer);
    const parts = new Int16Array(packed.geometry.buffer);
    const halves = new Uint16Array(packed.harmonics.buffer);
    const sum = new Float32Array(WIDTH);
    const bits = new Uint32Array(sum.buffer);
    for (let row = 0; row < rows; row++) {
      sum.fill(0);
      for (let level = 0; weights[level] && row < levels[level].length; level++) {
        const { changes } = levels[level];
        for (let k = 0; k < WIDTH; k++) sum[k] += weights[level] * changes[row * WIDTH + k];
      }
      const word = row * GEOMETRY_WORDS;
      for (let axis = 0; axis < 3; axis++) {
        floats[word + axis] += sum[axis];
        const code = codes[2 * word + 8 + axis] + (sum[SCALES + axis] / LOG_SCALE_RANGE) * 65535;
        codes[2 * word + 8 + axis] = clamp(code + 0.5, 0, 65535);
      }
      const alpha = clamp(codes[2 * word + 11], 0.5, 65534.5) / 65535;
      const logit = Math.log(alpha / (1 - alpha));
      const limited = logit + weights[0] * (clamp(logit, -LARGEST_LOGIT, LARGEST_LOGIT) - logit);
      codes[2 * word + 11] = 65535 / (1 + Math.exp(-limited - sum[OPACITY])) + 0.5;
      turn(parts, 2 * word + 12, sum[TURN], sum[TURN + 1], sum[TURN + 2]);
      for (let k = COLOR, at = row * halvesPerRow; k < WIDTH; k++, at++) {
        sum[k] += fromHalf(halves[at]);
        halves[at] = toHalf(bits[k]);
      }
    }
    return rows;
  }
}

/** Multiplies a packed quaternion by (1, a, b, c), at length 1.
 * @param {Int16Array} parts @param {number} at @param {number} a @param {number} b @param {number} c */
function turn(parts, at, a, b, c) {
  const w = parts[at];
  const x = parts[at + 1];
  const y = parts[at + 2];
  const z = parts[at + 3];
  // Just under 1, so that no rounding passes the largest code.
  const gain = 0.9999 / Math.sqrt(1 + a * a + b * b + c * c);
  parts[at] = gain * (w - x * a - y * b - z * c);
  parts[at + 1] = gain * (x + w * a + y * c - z * b);
  parts[at + 2] = gain * (y + w * b + z * a - x * c);
  parts[at + 3] = gain * (z + w * c + x * b - y * a);
}
