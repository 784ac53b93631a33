// Which way is up in a file that does not say. splatkit/core/up.py makes the same guess where there
// is no browser, and tests/core/test_up.py holds both to it.

/** @import { Vector } from "./algebra.js" */
import { add, cross, dot, length, normalize, scale, subtract } from "./algebra.js";
import { distance2, quantile, sum, thinned } from "./samples.js";

/** Roughly: it is that of the first photo. */
export const COLMAP_UP = [0, -1, 0];
const NEIGHBOURS = 16;
// A plane that makes up less of the view is ground only if it lies as ground is expected to.
const GROUND_SHARE = 1 / 3;
const HABIT_LEAN = 0.05;

/** @type {(degrees: number) => number} */
const cosine = (degrees) => Math.cos((degrees * Math.PI) / 180);

/** The custom of the file's format or writer, if any, unless the model's ground says otherwise.
 * @param {Vector[]} points In radii from the subject's centre. @param {Vector} [custom] */
export function findUp(points, custom) {
  if (points.length < 100) return custom;
  const usual = custom ?? COLMAP_UP;
  const patches = patchesOf(points);
  const ground = custom
    ? findGround(patches, [usual], 3)
    : findGround(patches, [usual, [0, 0, 1]], 1);
  if (!ground) return custom;

  const { origin, normal, on } = ground;
  const isAxis = normal.some((part) => Math.abs(part) > cosine(custom ? 8 : 4));
  const up = isAxis ? normal.map(Math.round) : normal;
  const isTiltedUsual = dot(up, usual) > cosine(30);
  if (isTiltedUsual && !custom) return up;
  /** @param {Patch} patch */
  const heightOf = (patch) => dot(subtract(patch.origin, origin), normal);
  // One face of a solid lies under the opposite one. Ground lies open.
  const lid = patches
    .filter((patch) => heightOf(patch) > 0.1 && heightOf(patch) < 2)
    .filter((patch) => Math.abs(dot(patch.normal, normal)) > 0.7)
    .map((patch) => add(patch.origin, normal, -heightOf(patch)));
  const open = on.filter((patch) =>
    lid.every((point) => distance2(point, patch.origin) > 0.1 ** 2),
  );
  if (areaOf(open) < 0.2 * areaOf(on)) return custom;
  if (isTiltedUsual || (!custom && up[2] === 1)) return up;
  // Against a custom, a plane is a wall or a picture if nothing stands on it, or if it is plumb.
  const isPlumb = Math.abs(dot(up, usual)) < cosine(82) && Math.abs(up[2]) < 1;
  const standing = patches.filter((patch) => heightOf(patch) > 0.15);
  const carries = !custom || (standing.length > 0.1 * patches.length && !isPlumb);
  return carries && areaOf(on) > GROUND_SHARE * areaOf(patches) ? up : custom;
}

/** @typedef {{ origin: Vector, normal: Vector, remoteness: number, area: number, thickness: number }} Patch */

/** @type {(patches: Patch[]) => number} */
const areaOf = (patches) => sum(patches.map(({ area }) => area));

/** @param {Vector[]} points @returns {Patch[]} */
function patchesOf(points) {
  const patches = thinned(points, 2000).map((point) => {
    const nearest = nearestTo(point, points);
    const plane = fitPlane(nearest);
    const remoteness = 1 + dot(plane.origin, plane.origin);
    // Each patch counts by the share of the view that it takes up from the orbit.
    const area = distance2(point, nearest[NEIGHBOURS - 1]) / (3 + remoteness);
    return { ...plane, remoteness, area, thickness: 0.03 * Math.sqrt(remoteness) };
  });
  const largest = quantile(
    patches.map(({ area }) => area),
    0.8,
  );
  return patches.map((patch) => ({ ...patch, area: Math.min(patch.area, largest) }));
}

/** The largest plane near the subject with little beneath it.
 * @param {Patch[]} patches @param {Vector[]} habits The ways that ground is expected to face.
 * @param {number} trust How much more a plane counts for facing so. */
function findGround(patches, habits, trust) {
  let best = 0;
  let ground = null;
  const nearness = sum(patches.map((each) => 1 / each.remoteness));
  for (let { origin, normal } of thinned(patches, 300)) {
    /** In thicknesses. @param {Patch} patch */
    const heightOf = (patch) => (dot(patch.origin, normal) - dot(origin, normal)) / patch.thickness;
    let on = patches;
    for (let round = 0; round < 3 && on.length >= 3; round++) {
      on = patches.filter(
        (patch) => Math.abs(heightOf(patch)) < 1 && Math.abs(dot(patch.normal, normal)) > 0.9,
      );
      if (on.length >= 3) ({ origin, normal } = fitPlane(on.map((patch) => patch.origin)));
    }
    const sides = patches.map((patch) => Math.sign(Math.trunc(heightOf(patch))));
    const cosines = habits.map((habit) => dot(habit, normal));
    // On bare ground, only habit tells one side from the other.
    const lean = sum(sides.map((side, k) => side / patches[k].remoteness)) / nearness;
    const facing = lean + HABIT_LEAN * sum(cosines) < 0 ? -1 : 1;
    const above = sides.filter((side) => side * facing >= 0).length / sides.length;
    const habit = 1 + trust * Math.max(...scale(cosines, facing), 0) ** 4;
    const score = habit * areaOf(on) * above ** 2;
    if (score > best) [best, ground] = [score, { origin, normal: scale(normal, facing), on }];
  }
  return ground;
}

/** @param {Vector} point @param {Vector[]} points */
function nearestTo(point, points) {
  const nearest = Array(NEIGHBOURS).fill(point);
  const distances = new Float64Array(NEIGHBOURS).fill(Infinity);
  for (const other of points) {
    const distance = distance2(point, other);
    let k = NEIGHBOURS - 1;
    if (distance >= distances[k]) continue;
    for (; k > 0 && distances[k - 1] > distance; k--) {
      distances[k] = distances[k - 1];
      nearest[k] = nearest[k - 1];
    }
    distances[k] = distance;
    nearest[k] = other;
  }
  return nearest;
}

/** @param {Vector[]} points */
function fitPlane(points) {
  const origin = scale(
    points.reduce((total, point) => add(total, point)),
    1 / points.length,
  );
  const offsets = points.map((point) => subtract(point, origin));
  const [x, y, z] = [0, 1, 2].map((i) =>
    [0, 1, 2].map((j) => sum(offsets.map((offset) => offset[i] * offset[j]))),
  );
  // The adjugate's strongest direction is the covariance's weakest.
  const adjugate = [cross(y, z), cross(z, x), cross(x, y)];
  let normal = adjugate.reduce((a, b) => (length(a) > length(b) ? a : b));
  for (let round = 0; round < 4; round++)
    normal = normalize(adjugate.map((row) => dot(row, normal)));
  return { origin, normal };
}
