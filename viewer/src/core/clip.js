// Gaussians that move, turn and fade, as in splatkit/core/clip.py.

/**
 * @typedef {object} Motion
 * @property {Uint32Array<ArrayBuffer>} rows MOTION_WORDS each; all but the mask are float32.
 * @property {number} intervals Bit k of a mask is set if its row shows in the k-th of these.
 * @property {number} seconds The clip's length, or 0 if that is not known.
 */

/** Where a row keeps its time, 1 over its duration, its mask, three vectors of motion and its spin. */
export const CENTRE = 0;
export const PACE = 1;
export const MASK = 2;
export const TRAVEL = 3;
export const SPIN = 12;
export const MOTION_WORDS = 16;

/**
 * Statements, in the dialect of footprint.js, that bring `centre`, `alpha` and `quaternion` to the
 * layer's time. A row that is masked or faded is left after one load.
 * @param {(group: number) => string} load The expression for four of the row's words.
 */
export const moveShader = (load) => /* wgsl */ `
  let life: vec4u = ${load(0)};
  if (((life.z >> u32(layer.clock.y)) & 1u) == 0u) { return; }
  let timing: vec3f = floatsFromBits(life.xyw);
  let since: f32 = layer.clock.x - timing.x;
  alpha *= exp(-(since * timing.y) * (since * timing.y));
  if (alpha < 1.0 / 255.0) { return; }
  let slow: vec4u = ${load(1)};
  let fast: vec4u = ${load(2)};
  let spin: vec4u = ${load(3)};
  let first: vec3f = floatsFromBits(vec3u(life.w, slow.xy));
  let second: vec3f = floatsFromBits(vec3u(slow.zw, fast.x));
  centre += since * (first + since * (second + since * floatsFromBits(fast.yzw)));
  quaternion += since * vec4f(floatsFromBits(spin.xyz), floatsFromBits(spin.www).x);
`;

/** Writes each row's centre at a time.
 * @param {Float32Array} centres Three numbers a row. @param {Uint32Array} rows Of a Motion.
 * @param {number} time @param {Float32Array} moved */
export function moveCentres(centres, rows, time, moved) {
  const floats = new Float32Array(rows.buffer);
  for (let k = 0, at = 0; k < centres.length; at += MOTION_WORDS) {
    const since = time - floats[at + CENTRE];
    for (let b = at + TRAVEL; b < at + TRAVEL + 3; b++, k++)
      moved[k] = centres[k] + since * (floats[b] + since * (floats[b + 3] + since * floats[b + 6]));
  }
}

/** Whether a row is drawn at a time, as `moveShader` decides for an opaque one.
 * @param {Motion} motion @param {number} row @param {number} time */
export function showsAt({ rows, intervals }, row, time) {
  const [centre, pace] = new Float32Array(rows.buffer, 4 * row * MOTION_WORDS, 2);
  const interval = Math.min(Math.floor(time * intervals), intervals - 1);
  const isAlive = Math.exp(-(((time - centre) * pace) ** 2)) >= 1 / 255;
  return isAlive && Boolean((rows[row * MOTION_WORDS + MASK] >>> interval) & 1);
}
