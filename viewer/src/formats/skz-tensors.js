// A method's extra columns and shared tensors in a .skz.

/** @import { Take } from "./bytes.js" */

/** @typedef {{ name: string, dtype: string, shape: number[], step: number }} Entry */

/** The types that the methods which the viewer knows store. Others are skipped. */
const ARRAYS = {
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  int32: Int32Array,
  float32: Float32Array,
};

/** @param {number[]} shape */
export const elementsOf = (shape) => shape.reduce((product, side) => product * side, 1);

/**
 * Takes `width` sets of byte planes of `count` numbers each, and returns them.
 * @param {Entry} entry @param {number} count @param {number} width @param {Take} take
 * @param {Float32Array} [rows] Gets them, in `count` rows of `width`.
 */
export function readNumbers({ dtype, step }, count, width, take, rows) {
  const size = step ? 4 : Number(dtype.match(/\d+/)?.[0] ?? 8) / 8;
  const planes = take(count * width * size);
  const kind = step ? Int32Array : ARRAYS[/** @type {keyof typeof ARRAYS} */ (dtype)];
  if (!rows || !kind) return planes;
  const numbers = new kind(count);
  const bytes = new Uint8Array(numbers.buffer);
  for (let column = 0, at = 0; column < width; column++) {
    for (let byte = 0; byte < size; byte++)
      for (let row = 0; row < count; row++) bytes[row * size + byte] = planes[at++];
    for (let row = 0; row < count; row++) {
      const code = numbers[row];
      rows[row * width + column] = step ? ((code >>> 1) ^ -(code & 1)) * step : code;
    }
  }
  return planes;
}
