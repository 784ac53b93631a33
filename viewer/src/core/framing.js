// The first view of a file that comes without cameras: where the subject is, and from where it shows.

/** @import { Vector } from "./algebra.js" */
/** @import { Packed } from "./packed.js" */
import { normalize, scale, subtract } from "./algebra.js";
import { colorOf, GEOMETRY_WORDS, unpackRow } from "./packed.js";
import { distance2, quantile, thinned } from "./samples.js";
import { COLMAP_UP, findUp } from "./up.js";
import { findVantage } from "./vantage.js";

const [SAMPLE_ROWS, LARGEST_ROWS] = [12000, 1000];

/** Evenly spread Gaussians, solid ones where there are enough. @param {Packed} packed */
export function sampleOf(packed) {
  const step = Math.ceil(packed.count / SAMPLE_ROWS);
  const rows = Array.from({ length: Math.ceil(packed.count / step) }, (_, k) => ({
    ...unpackRow(packed, k * step),
    color: colorOf(packed, k * step),
  }));
  const solid = rows.filter(({ opacity }) => opacity > 0.1);
  const kept = solid.length >= 0.1 * rows.length ? solid : rows;
  return {
    points: kept.map(({ centre }) => centre),
    sizes: kept.map(({ scales }) => Math.max(...scales)),
    colors: kept.map(({ color }) => color),
    largest: largestOf(packed),
    up: packed.up,
    usualUp: packed.usualUp,
  };
}

/** Any one of these can fill a view, so a sample will not do. @param {Packed} packed */
function largestOf(packed) {
  const codes = new Uint16Array(packed.geometry.buffer);
  const areas = new Uint32Array(packed.count).map((_, row) => {
    const at = 2 * GEOMETRY_WORDS * row + 8;
    return (
      codes[at] + codes[at + 1] + codes[at + 2] - Math.min(codes[at], codes[at + 1], codes[at + 2])
    );
  });
  const step = Math.ceil(areas.length / 1e5);
  const least = quantile(
    areas.filter((_, row) => row % step === 0),
    Math.max(1 - LARGEST_ROWS / areas.length, 0.9),
  );
  const rows = [];
  for (let row = 0; row < areas.length; row++) if (areas[row] > least) rows.push(row);
  return thinned(rows, 2 * LARGEST_ROWS).map((row) => unpackRow(packed, row));
}

/** `isUpKnown` is false where neither the file nor its shape gave a hint.
 * @param {ReturnType<typeof sampleOf>} sample */
export function frameSample(sample) {
  const { points, sizes } = sample;
  const subject = findSubject(points, sizes);
  subject.radius = Math.max(subject.radius, 3 * quantile(sizes, 0.5));
  const inRadii = points.map((point) => scale(subtract(point, subject.centre), 1 / subject.radius));
  const found = sample.up ? normalize(sample.up) : findUp(inRadii, sample.usualUp);
  const up = found ?? COLMAP_UP;
  // Thin parts, such as a guitar's neck, have few Gaussians and still belong in the picture.
  const whole = sphereAbout(points, 0.002);
  const isCutOut = whole.radius > subject.radius && whole.radius < 2 * subject.radius;
  const sphere = isCutOut ? whole : subject;
  return { ...sphere, up, isUpKnown: Boolean(found), eye: findVantage(sample, sphere, up) };
}

/** The densest clump that stands clear of its surroundings, which may be everything.
 * Surroundings are coarser. Where much else is as fine as the clump, all of that is the subject.
 * @param {Vector[]} points @param {number[]} sizes */
function findSubject(points, sizes) {
  const [trials, crowd] = [thinned(points, 200), thinned(points, 2000)];
  const crowding = trials.map((trial) =>
    quantile(
      crowd.map((point) => distance2(point, trial)),
      1 / 30,
    ),
  );
  let [centre, radius] = [trials[crowding.indexOf(Math.min(...crowding))], 0];
  let inClump = points.map(() => true);
  for (let round = 0; round < 3; round++) {
    const distances = points.map((point) => Math.sqrt(distance2(point, centre)));
    const ordered = Float64Array.from(distances).sort();
    // On a surface, twice the radius holds four times the points. Past a clump it gains few.
    const edge = ordered.find(
      (distance, k) =>
        k >= Math.floor(points.length / 30) &&
        !(ordered[Math.floor(1.25 * (k + 1))] <= 2 * distance),
    );
    inClump = distances.map((distance) => distance <= 1.5 * (edge ?? Infinity));
    ({ centre, radius } = sphereAbout(points.filter((_, k) => inClump[k])));
  }
  const clumpSizes = sizes.filter((_, k) => inClump[k]);
  const largestFine = 1.01 * quantile(clumpSizes, 0.5);
  const fine = points.filter((_, k) => sizes[k] <= largestFine);
  const isOneOfMany = fine.length > 1.5 * clumpSizes.filter((size) => size <= largestFine).length;
  return isOneOfMany ? sphereAbout(fine) : { centre, radius };
}

/** It holds all but the strays. @param {Vector[]} points @param {number} strays Their share at each end. */
function sphereAbout(points, strays = 0.02) {
  const centre = [0, 1, 2].map((axis) => {
    const along = points.map((point) => point[axis]);
    return (quantile(along, strays) + quantile(along, 1 - strays)) / 2;
  });
  const distances2 = points.map((point) => distance2(point, centre));
  return { centre, radius: Math.sqrt(quantile(distances2, 1 - 2.5 * strays)) };
}
