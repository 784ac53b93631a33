// Finding the surface under a pixel.
//
// A trained surface is no sheet: it is a layer of translucent Gaussians, with large soft ones behind
// it and haze in front. So a ray's median depth lies too deep, or in the haze. The small Gaussians
// that show are what the photos have pinned down, and they say where the surface is.

/** @import { Mesh } from "../mesh/gltf.js" */
/** @import { Vector } from "../core/algebra.js" */
/** @import { Layer } from "../core/layer.js" */
/** @import { Packed } from "../core/packed.js" */
/** @import { View } from "../core/view.js" */

import { add, column, cross, dot, fromAxes, invert, rotation, transform } from "../core/algebra.js";
import { CENTRE, MOTION_WORDS, moveCentres, PACE, SPIN } from "../core/clip.js";
import { centresOf, DELETED, GEOMETRY_WORDS, scaleFromCode, unpackRow } from "../core/packed.js";
import { rayThrough } from "../core/view.js";
import { VERTEX_FLOATS } from "../mesh/gltf.js";

/** @typedef {{ origin: Vector, direction: Vector }} Ray */
/** @typedef {Layer & { packed: Packed, states?: Uint8Array }} Pickable */
/**
 * @typedef {object} Hit
 * @property {number} distance To where the Gaussian is densest on the ray.
 * @property {number} order The distance to its centre, by which it is blended.
 * @property {number} alpha
 * @property {number} blur How unsure `distance` is, as a share of it.
 */

/** In pixels: what the renderers add to every Gaussian. */
const DILATION = Math.sqrt(0.3);
const [FAINTEST_HIT, FAINTEST_SURFACE] = [1 / 255, 0.2];
/** Training leaves surfaces a little too clear. */
const THICKENING = 1.5;
/** As shares of the distance: hits this close are of one surface, and none is surer than the second. */
const [SURFACE_DEPTH, LEAST_BLUR] = [0.015, 0.002];

/** The point of the surface that shows at a pixel, or null if next to nothing does.
 * @param {{ layers: Pickable[], meshes: Mesh[] }} scene @param {View} view @param {number} x @param {number} y */
export function pick({ layers, meshes }, view, x, y) {
  const ray = rayThrough(view, x, y);
  const hits = [
    ...layers.flatMap((layer) => (layer.isDrawn ? hitsIn(layer, ray, DILATION / view.fx) : [])),
    ...meshes.flatMap((mesh) => (mesh.visible ? trianglesOn(mesh, ray) : [])),
  ].filter(({ distance, order }) => Math.min(distance, order) > view.near);
  const light = hits.reduce((left, { alpha }) => left * (1 - alpha), 1);
  return 1 - light < FAINTEST_SURFACE ? null : add(ray.origin, ray.direction, surfaceAmong(hits));
}

/** The distance at which most shows, refined by the sharpest hits there. @param {Hit[]} hits */
function surfaceAmong(hits) {
  let light = 1;
  const shown = hits
    .sort((a, b) => a.order - b.order)
    .map(({ distance, alpha, blur }) => {
      const before = light;
      light *= (1 - alpha) ** THICKENING;
      return { distance, blur, width: Math.hypot(blur, SURFACE_DEPTH), weight: before - light };
    })
    .filter(({ weight }) => weight > 1e-4);
  /** @type {(hit: (typeof shown)[number], at: number) => number} */
  const vote = ({ distance, width, weight }, at) =>
    weight * Math.exp(-(((at / distance - 1) / width) ** 2) / 2);
  const densities = shown.map(({ distance }) =>
    shown.reduce((sum, hit) => sum + vote(hit, distance) / hit.width, 0),
  );
  const peak = shown[densities.indexOf(Math.max(...densities))].distance;
  const weights = shown.map((hit) => vote(hit, peak) / Math.hypot(hit.blur, LEAST_BLUR) ** 4);
  const total = weights.reduce((a, b) => a + b);
  return shown.reduce((sum, { distance }, k) => sum + (weights[k] / total) * distance, 0);
}

/** @param {Pickable} layer @param {Ray} ray @param {number} spread The dilation, as an angle. */
function hitsIn(layer, ray, spread) {
  const { packed, states, matrix, count } = layer;
  const toModel = invert(matrix);
  const [origin, direction] = [
    transform(toModel, ray.origin),
    transform(toModel, ray.direction, 0),
  ];
  const speed = Math.hypot(...direction);
  const [{ centres, stride }, codes] = [centresNow(layer), new Uint16Array(packed.geometry.buffer)];
  const reaches = new Float32Array(256).map((_, high) => 3 * scaleFromCode(256 * (high + 1)));
  /** @type {Hit[]} */
  const hits = [];
  for (let row = 0; row < count; row++) {
    const x = centres[row * stride] - origin[0];
    const y = centres[row * stride + 1] - origin[1];
    const z = centres[row * stride + 2] - origin[2];
    const ahead = (x * direction[0] + y * direction[1] + z * direction[2]) / speed;
    const dilation = ahead * spread;
    const at = 2 * row * GEOMETRY_WORDS + 8;
    const reach = 3 * dilation + reaches[Math.max(codes[at], codes[at + 1], codes[at + 2]) >> 8];
    const isNear = ahead > 0 && x * x + y * y + z * z - ahead * ahead <= reach * reach;
    if (!isNear || states?.[row] === DELETED) continue;
    const { scales, quaternion, opacity } = rowNow(layer, row);
    const [axes, drawn] = [rotation(quaternion), scales.map((size) => Math.hypot(size, dilation))];
    const inSigmas = (/** @type {Vector} */ vector) =>
      drawn.map((size, axis) => dot(column(axes, axis), vector) / size);
    const [start, step] = [inSigmas([-x, -y, -z]), inSigmas(direction)];
    const distance = -dot(start, step) / dot(step, step);
    const closest = add(start, step, distance);
    const [, middle, longest] = scales.toSorted((a, b) => a - b);
    const dimming = layer.antialiased
      ? (middle * longest) / Math.hypot(middle, dilation) / Math.hypot(longest, dilation)
      : 1;
    const alpha = layer.opacity * dimming * opacity * Math.exp(-dot(closest, closest) / 2);
    const blur = Math.hypot(1 / Math.hypot(...step), longest / speed / 2) / distance;
    if (alpha >= FAINTEST_HIT)
      hits.push({ distance, order: ahead / speed, alpha: Math.min(alpha, 0.999), blur });
  }
  return hits;
}

/** Those of a clip are where they are at its present time. @param {Pickable} layer */
function centresNow({ packed, time }) {
  const centres = centresOf(packed);
  if (!packed.motion) return { centres, stride: GEOMETRY_WORDS };
  const moved = centres.filter((_, word) => word % GEOMETRY_WORDS < 3);
  moveCentres(moved, packed.motion.rows, time, moved);
  return { centres: moved, stride: 3 };
}

/** @param {Pickable} layer @param {number} row */
function rowNow({ packed, time }, row) {
  const still = unpackRow(packed, row);
  if (!packed.motion) return still;
  const motion = new Float32Array(packed.motion.rows.buffer, 4 * row * MOTION_WORDS, MOTION_WORDS);
  const since = time - motion[CENTRE];
  return {
    ...still,
    opacity: still.opacity * Math.exp(-((since * motion[PACE]) ** 2)),
    quaternion: add(still.quaternion, [...motion.subarray(SPIN)], 32767 * since),
  };
}

/** @param {Mesh} mesh @param {Ray} ray */
function trianglesOn({ primitives, matrix }, ray) {
  const toMesh = invert(matrix);
  const [origin, direction] = [transform(toMesh, ray.origin), transform(toMesh, ray.direction, 0)];
  // In these axes the ray is the positive z axis, and z is the distance along it.
  const side = cross(
    direction,
    Math.abs(direction[0]) > Math.abs(direction[1]) ? [0, 1, 0] : [1, 0, 0],
  );
  const m = invert(fromAxes(side, cross(direction, side), direction, origin));
  const hits = [];
  for (const { vertices, indices } of primitives) {
    const [x, y, z] = [0, 1, 2].map((axis) =>
      new Float64Array(vertices.length / VERTEX_FLOATS).map((_, row) => {
        const at = row * VERTEX_FLOATS;
        return (
          m[axis] * vertices[at] +
          m[axis + 4] * vertices[at + 1] +
          m[axis + 8] * vertices[at + 2] +
          m[axis + 12]
        );
      }),
    );
    for (let k = 0; k < indices.length; k += 3) {
      const [a, b, c] = [indices[k], indices[k + 1], indices[k + 2]];
      const u = x[b] * y[c] - y[b] * x[c];
      const v = x[c] * y[a] - y[c] * x[a];
      const w = x[a] * y[b] - y[a] * x[b];
      if (Math.min(u, v, w) < 0 && Math.max(u, v, w) > 0) continue;
      const distance = (u * z[a] + v * z[b] + w * z[c]) / (u + v + w);
      if (distance > 0) hits.push({ distance, order: distance, alpha: 1, blur: 0 });
    }
  }
  return hits;
}
