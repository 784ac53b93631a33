// From where a subject looks best: the side with the most detail, and with nothing in the way.

/** @import { Vector } from "./algebra.js" */
/** @import { sampleOf } from "./framing.js" */
import { add, clamp, column, cross, dot, normalize, rotation, scale, subtract } from "./algebra.js";
import { distance2, quantile, sum, thinned } from "./samples.js";

/** @typedef {ReturnType<typeof sampleOf>} Sample */
/** @typedef {{ centre: Vector, radius: number }} Sphere */

/** Across the shorter side, in radians. */
export const FIELD_OF_VIEW = Math.PI / 4;
const [SIDES, THUMBNAIL, RAYS] = [12, 48, 24];
/** Of the distance at which all of the subject shows. A nearer one is tried where the view is blocked. */
const DISTANCES = [1, 0.6, 0.35];
const CLEAR = 0.7;

/** A level direction: from the south where z is up, or else from behind COLMAP's first camera.
 * @param {Vector} up */
export function frontOf(up) {
  const front = Math.abs(up[2]) > 0.9 ? [0, -1, 0] : [0, 0, -1];
  return normalize(add(front, up, -dot(front, up)));
}

/** Where a camera just takes in a sphere.
 * @param {Sphere} sphere @param {Vector} up @param {Vector} side Level. @param {number} elevation In radians. */
export function eyeFor({ centre, radius }, up, side = frontOf(up), elevation = 0.35) {
  const back = add(scale(side, Math.cos(elevation)), up, Math.sin(elevation));
  return add(centre, back, radius / Math.sin(FIELD_OF_VIEW / 2));
}

/** @param {Sample} sample @param {Sphere} sphere @param {Vector} up */
export function findVantage(sample, { centre, radius }, up) {
  const subject = sample.points.filter((point) => distance2(point, centre) <= radius ** 2);
  if (subject.length < 100) return eyeFor({ centre, radius }, up);
  const heights = subject.map((point) => dot(point, up));
  const isTerrain = quantile(heights, 0.95) - quantile(heights, 0.05) < 0.25 * radius;
  const [front, targets, veils] = [frontOf(up), thinned(subject, RAYS), sample.largest.map(veilOf)];
  const bests = [];
  for (const distance of DISTANCES) {
    const views = Array.from({ length: SIDES }, (_, k) => {
      const angle = (2 * Math.PI * k) / SIDES;
      const side = add(scale(front, Math.cos(angle)), cross(up, front), Math.sin(angle));
      const eye = eyeFor(
        { centre, radius: distance * radius },
        up,
        side,
        isTerrain ? 0.7 : undefined,
      );
      const clearness = clearnessOf(veils, eye, targets);
      return {
        eye,
        clearness,
        worth: clearness ** 2 * detailIn(thumbnail(sample, eye, centre, up)),
      };
    });
    // The middle of a good stretch is the subject's face. The usual front wins a close call.
    const scores = views.map(
      (_, k) =>
        (k ? 1 : 1.1) * sum([SIDES - 1, 0, 1].map((step) => views[(k + step) % SIDES].worth)),
    );
    const best = views[scores.indexOf(Math.max(...scores))];
    if (best.clearness > CLEAR) return best.eye;
    bests.push(best);
  }
  return bests.reduce((a, b) => (b.clearness > a.clearness + 0.1 ? b : a)).eye;
}

/** A Gaussian with the axes that measure in its standard deviations. @param {Sample["largest"][number]} row */
function veilOf({ centre, scales, quaternion, opacity }) {
  const turn = rotation(quaternion);
  return { centre, opacity, axes: scales.map((size, axis) => scale(column(turn, axis), 1 / size)) };
}

/** The mean share of light that gets from near the targets to the eye.
 * @param {ReturnType<typeof veilOf>[]} veils @param {Vector} eye @param {Vector[]} targets */
function clearnessOf(veils, eye, targets) {
  const [rays, light] = [targets.map((target) => subtract(target, eye)), targets.map(() => 1)];
  for (const { centre, opacity, axes } of veils) {
    const start = axes.map((axis) => dot(axis, eye) - dot(axis, centre));
    for (const [k, ray] of rays.entries()) {
      const step = [dot(axes[0], ray), dot(axes[1], ray), dot(axes[2], ray)];
      const along = -dot(start, step) / dot(step, step);
      if (along > 0 && along < 0.85)
        light[k] *=
          1 - opacity * Math.exp(-Math.max(dot(start, start) + along * dot(start, step), 0) / 2);
    }
  }
  return sum(light) / light.length;
}

/** In each pixel, the colour of the nearest point.
 * @param {Sample} sample @param {Vector} eye @param {Vector} target @param {Vector} up */
function thumbnail({ points, colors }, eye, target, up) {
  const forward = normalize(subtract(target, eye));
  const right = normalize(cross(forward, up));
  const down = cross(forward, right);
  const focal = THUMBNAIL / 2 / Math.tan(FIELD_OF_VIEW / 2);
  const depths = new Float64Array(THUMBNAIL ** 2).fill(Infinity);
  /** @type {(Vector | undefined)[]} */
  const pixels = Array(THUMBNAIL ** 2).fill(undefined);
  for (const [row, point] of points.entries()) {
    const offset = subtract(point, eye);
    const depth = dot(offset, forward);
    const x = Math.floor((focal * dot(offset, right)) / depth + THUMBNAIL / 2);
    const y = Math.floor((focal * dot(offset, down)) / depth + THUMBNAIL / 2);
    if (depth <= 0 || Math.min(x, y) < 0 || Math.max(x, y) >= THUMBNAIL - 1) continue;
    // Four pixels each, so that the far side does not show between the points.
    for (const step of [0, 1, THUMBNAIL, THUMBNAIL + 1]) {
      const at = y * THUMBNAIL + x + step;
      if (depth < depths[at]) [depths[at], pixels[at]] = [depth, colors[row]];
    }
  }
  return pixels.map((color) => color?.map((part) => clamp(part, 0, 1)));
}

/** Outlines do not count. @param {(Vector | undefined)[]} pixels */
function detailIn(pixels) {
  let detail = 1e-3;
  for (const [at, color] of pixels.entries())
    for (const other of [pixels[at + 2], pixels[at + 2 * THUMBNAIL]])
      if (color && other) detail += distance2(color, other);
  return detail;
}
