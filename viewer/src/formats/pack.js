// From decoded rows to the layout of core/packed.js.

/** @import { Packed } from "../core/packed.js" */
/** @import { Table } from "./table.js" */
import { clamp } from "../core/algebra.js";
import {
  GEOMETRY_WORDS,
  harmonicGroups,
  LOG_SCALE_RANGE,
  LOWEST_LOG_SCALE,
  toHalf,
} from "../core/packed.js";
import { levelsOf } from "./levels.js";
import { motionOf } from "./motion.js";
import { blocksOf, COLOR, LOGIT, ROTATION, rowLength, SCALE, sigmoid } from "./table.js";

/** @param {Table} table @param {(fraction: number) => void} report @returns {Promise<Packed>} */
export async function pack(table, report) {
  const { count, degree, antialiased, offset, background, up, usualUp, turn, place } = table;
  const attributes = { antialiased, offset, background, up, usualUp, turn, place };
  const geometry = new Uint32Array(count * GEOMETRY_WORDS);
  const harmonics = new Uint32Array(count * 4 * harmonicGroups(degree));
  const packed = { ...attributes, count, degree, geometry, harmonics };
  for await (const block of blocksOf(table)) {
    packBlock(packed, block.rows, block.start, block.count);
    report((block.start + block.count) / count);
  }
  return { ...packed, levels: levelsOf(table), motion: motionOf(table) };
}

/** @param {Packed} packed @param {Float32Array} rows @param {number} start @param {number} count */
function packBlock(packed, rows, start, count) {
  const [width, halvesPerRow] = [rowLength(packed.degree), 8 * harmonicGroups(packed.degree)];
  const bits = new Uint32Array(rows.buffer);
  const floats = new Float32Array(packed.geometry.buffer);
  const shorts = new Uint16Array(packed.geometry.buffer);
  const halves = new Uint16Array(packed.harmonics.buffer);
  for (let row = start, at = 0; row < start + count; row++, at += width) {
    // A row that cannot be drawn stays all zeros, which is transparent.
    if (!isDrawable(rows, at, width)) continue;
    const word = row * GEOMETRY_WORDS;
    for (let axis = 0; axis < 3; axis++) {
      const fraction = (rows[at + SCALE + axis] - LOWEST_LOG_SCALE) / LOG_SCALE_RANGE;
      floats[word + axis] = rows[at + axis];
      shorts[2 * word + 8 + axis] = clamp(fraction, 0, 1) * 65535 + 0.5;
    }
    shorts[2 * word + 11] = sigmoid(rows[at + LOGIT]) * 65535 + 0.5;
    let squares = 0;
    for (let k = 0; k < 4; k++) squares += rows[at + ROTATION + k] ** 2;
    const gain = 32767 / Math.sqrt(squares);
    for (let k = 0; k < 4; k++)
      shorts[2 * word + 12 + k] = Math.round(rows[at + ROTATION + k] * gain);
    if (!squares) shorts[2 * word + 12] = 32767;
    for (let k = 0; k < width - COLOR; k++)
      halves[row * halvesPerRow + k] = toHalf(bits[at + COLOR + k]);
  }
}

/** An infinite logit and a log-scale of minus infinity have a meaning; other such values do not.
 * @param {Float32Array} rows @param {number} at @param {number} width */
export function isDrawable(rows, at, width) {
  let sum = 0;
  for (let k = 0; k < SCALE; k++) sum += rows[at + k] + Math.max(rows[at + SCALE + k], 0);
  for (let k = ROTATION; k < width; k++)
    sum += k === LOGIT ? Math.sign(rows[at + k]) : rows[at + k];
  return Number.isFinite(sum);
}
