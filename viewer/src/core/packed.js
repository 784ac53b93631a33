// Gaussians as both renderers read them.
//
// Geometry is eight words a row: three float32 for the centre, one unused, then 16 bits each for
// three log-scales, the opacity and the quaternion (w, x, y, z). Positions stay in full precision,
// and scales are logarithms because half floats lose the variance of a small Gaussian.
// Harmonics are half floats, RGB innermost, in rows padded to 16 bytes.

/** @import { Vector } from "./algebra.js" */
/** @import { Motion } from "./clip.js" */
/** @import { Level } from "./elastic.js" */

/**
 * @typedef {object} Attributes
 * @property {boolean} antialiased
 * @property {Vector} offset The world position of the origin of the centres.
 * @property {Vector} background
 * @property {Vector} [up] In the coordinates of the centres, where the file says.
 * @property {Vector} [usualUp] By the custom of its format or its writer.
 * @property {Vector} [turn] The quaternion by which splatkit stood the file upright.
 * @property {string[]} place The comments that place it, which a saved copy repeats.
 */

/**
 * @typedef {Attributes & {
 *   count: number, degree: number, geometry: Uint32Array<ArrayBuffer>, harmonics: Uint32Array<ArrayBuffer>,
 *   levels?: Level[], motion?: Motion
 * }} Packed
 */

export const SH_C0 = 0.28209479177387814;
export const GEOMETRY_WORDS = 8;
export const LOWEST_LOG_SCALE = -24;
export const LOG_SCALE_RANGE = 40;

const HALF_UNITS = new Float32Array(32).map((_, exponent) => 2 ** (exponent - 25));

/** A row's state while editing. Zero is an ordinary row. */
export const SELECTED = 1;
export const DELETED = 2;

/** How many 16-byte groups hold one row's harmonics. @param {number} degree */
export function harmonicGroups(degree) {
  return Math.ceil((3 * (degree + 1) ** 2) / 8);
}

/** The centres, at a stride of GEOMETRY_WORDS. @param {Packed} packed */
export function centresOf(packed) {
  return new Float32Array(packed.geometry.buffer);
}

/** @param {Packed} packed @param {number} row */
export function opacityOf(packed, row) {
  return (packed.geometry[row * GEOMETRY_WORDS + 5] >>> 16) / 65535;
}

/** The colour that a row has from all sides. @param {Packed} packed @param {number} row */
export function colorOf({ harmonics, degree }, row) {
  const halves = new Uint16Array(harmonics.buffer, 16 * row * harmonicGroups(degree), 3);
  return [...halves].map((half) => 0.5 + SH_C0 * fromHalf(half));
}

/** @param {number} code */
export function scaleFromCode(code) {
  return Math.exp(LOWEST_LOG_SCALE + (code / 65535) * LOG_SCALE_RANGE);
}

/** One row, in the model's coordinates. @param {Packed} packed @param {number} row */
export function unpackRow(packed, row) {
  const [buffer, start] = [packed.geometry.buffer, 4 * row * GEOMETRY_WORDS];
  return {
    centre: [...new Float32Array(buffer, start, 3)],
    scales: [...new Uint16Array(buffer, start + 16, 3)].map(scaleFromCode),
    quaternion: [...new Int16Array(buffer, start + 24, 4)],
    opacity: opacityOf(packed, row),
  };
}

/** A float32's bits as a half float's: rounded, flushed to zero and saturated. @param {number} bits */
export function toHalf(bits) {
  const magnitude = (((bits & 0x7fffffff) + 0x1000) >>> 13) - (112 << 10);
  return ((bits >>> 16) & 0x8000) | (magnitude < 0x400 ? 0 : Math.min(magnitude, 0x7bff));
}

/** @param {number} half */
export function fromHalf(half) {
  const magnitude = half & 0x7c00 ? (1024 + (half & 1023)) * HALF_UNITS[(half >> 10) & 31] : 0;
  return half & 0x8000 ? -magnitude : magnitude;
}
