// From a Gaussian to a quad on screen, as in splatkit/raster/reference.py. Both renderers use this
// text. It is WGSL in which every variable has its type, which is all that gl/shaders.js needs to
// turn it into GLSL.

import { DELETED, LOG_SCALE_RANGE, LOWEST_LOG_SCALE, SELECTED } from "./packed.js";

const MAX_ALPHA = "0.999";
const MIN_ALPHA = "(1.0 / 255.0)";
const DILATION = "0.3";
const JACOBIAN_MARGIN = "0.15";
const SELECTION_COLOR = "vec3f(1.0, 0.8, 0.1)";

/** Names and types of the uniforms that layerUniforms fills. */
export const LAYER_FIELDS = Object.entries({
  toCamera: "mat4x4f",
  toCrop: "mat4x4f",
  eye: "vec3f",
  opacity: "f32",
  focal: "vec2f",
  principal: "vec2f",
  size: "vec2f",
  range: "vec2f",
  splatScale: "f32",
  croppedOpacity: "f32",
  antialiased: "f32",
  orthographic: "f32",
  clock: "vec4f",
});

/** From a packed row's `head` and `tail` and its `state`, to what PROJECT takes.
 * @param {string} move For a clip, the statements of `moveShader`. */
export const unpackShader = (move) => /* wgsl */ `
  if (state == ${DELETED}u) { return; }
  let selected: bool = state == ${SELECTED}u;
  var centre: vec3f = floatsFromBits(head.xyz);
  let codes: vec4f = vec4f(unpack2x16unorm(tail.x), unpack2x16unorm(tail.y));
  var alpha: f32 = codes.w;
  var quaternion: vec4f = vec4f(unpack2x16snorm(tail.z), unpack2x16snorm(tail.w));
  ${move}
  let scales: vec3f = exp(${LOWEST_LOG_SCALE}.0 + ${LOG_SCALE_RANGE}.0 * codes.xyz);
  let q: vec4f = normalize(quaternion).yzwx;
  let shape: mat3x3f = mat3x3f(
    2.0 * scales.x * vec3f(0.5 - q.y * q.y - q.z * q.z, q.x * q.y + q.w * q.z, q.x * q.z - q.w * q.y),
    2.0 * scales.y * vec3f(q.x * q.y - q.w * q.z, 0.5 - q.x * q.x - q.z * q.z, q.y * q.z + q.w * q.x),
    2.0 * scales.z * vec3f(q.x * q.z + q.w * q.y, q.y * q.z - q.w * q.x, 0.5 - q.x * q.x - q.y * q.y));
`;

/**
 * Takes `centre`, `alpha` and a `shape` whose product with its transpose is the covariance.
 * Returns from the enclosing function if nothing shows, and else leaves the view direction in `d`.
 */
export const PROJECT = /* wgsl */ `
  let point: vec3f = (layer.toCamera * vec4f(centre, 1.0)).xyz;
  if (!(alpha >= ${MIN_ALPHA} && point.z >= layer.range.x && point.z <= layer.range.y)) { return; }
  let perspective: f32 = 1.0 - layer.orthographic;
  let zoom: vec2f = layer.focal / (perspective * point.z + layer.orthographic);
  let pixel: vec2f = zoom * point.xy + layer.principal;
  let anchor: vec2f = clamp(pixel, -${JACOBIAN_MARGIN} * layer.size, (1.0 + ${JACOBIAN_MARGIN}) * layer.size);
  let slope: vec2f = perspective * (anchor - layer.principal) / layer.focal;
  let turn: mat3x3f = mat3x3f(layer.toCamera[0].xyz, layer.toCamera[1].xyz, layer.toCamera[2].xyz);
  let rows: mat3x3f = transpose(turn * shape) * layer.splatScale;
  let rowX: vec3f = zoom.x * (rows[0] - slope.x * rows[2]);
  let rowY: vec3f = zoom.y * (rows[1] - slope.y * rows[2]);
  let xx: f32 = dot(rowX, rowX) + ${DILATION};
  let xy: f32 = dot(rowX, rowY);
  let yy: f32 = dot(rowY, rowY) + ${DILATION};
  // Unlike xx * yy - xy * xy, the cross product stays accurate for needles.
  let normal: vec3f = cross(rowX, rowY);
  let area2: f32 = dot(normal, normal) + ${DILATION} * (xx + yy - ${DILATION});

  var opacity: f32 = alpha * layer.opacity;
  if (layer.antialiased > 0.0) { opacity *= sqrt(dot(normal, normal) / area2); }
  let boxed: vec3f = abs((layer.toCrop * vec4f(centre, 1.0)).xyz);
  if (max(boxed.x, max(boxed.y, boxed.z)) > 1.0) { opacity *= layer.croppedOpacity; }
  if (!(opacity >= ${MIN_ALPHA} && area2 < 1e36)) { return; }
  let extent: vec2f = sqrt(2.0 * log(opacity / ${MIN_ALPHA}) * vec2f(xx, yy));
  let outside: vec2f = abs(pixel - 0.5 * layer.size) - 0.5 * layer.size - extent;
  if (!(outside.x < 0.0 && outside.y < 0.0)) { return; }

  let spread: f32 = length(vec2f(0.5 * (xx - yy), xy));
  let longest: f32 = 0.5 * (xx + yy) + spread;
  let sigmas: vec2f = sqrt(vec2f(longest, area2 / longest));
  var major: vec2f = normalize(vec2f(0.5 * abs(xx - yy) + spread + 1e-9, xy));
  if (yy > xx) { major = major.yx; }
  // The expected depth changes along each axis, so a mesh cuts a flat splat where the two meet.
  let lean: vec2f = vec2f(dot(rows[2], rowX), dot(rows[2], rowY)) / max(abs(point.z), 1e-9);
  let tilt: vec2f = vec2f(dot(lean, major), dot(lean, vec2f(-major.y, major.x))) / sigmas;
  let d: vec3f = normalize(centre - layer.eye);
`;

/** After PROJECT, packs the splat and its `color` into the 32 bytes of `place` and `look`. */
export const RECORD = /* wgsl */ `
  var shown: vec3f = min(color, vec3f(6e4));
  if (selected) { shown = mix(min(color, vec3f(1.0)), ${SELECTION_COLOR}, 0.7); }
  let place: vec4u = vec4u(bitsFromFloats(vec3f(pixel, point.z)), pack2x16snorm(major));
  let look: vec4u = vec4u(
    pack2x16float(min(sigmas, vec2f(6e4))),
    pack2x16float(clamp(tilt, vec2f(-6e4), vec2f(6e4))),
    pack2x16float(shown.rg),
    pack2x16float(vec2f(shown.b, min(opacity, 6e4))));
`;

/** From a record and a `corner` of -1 or 1, to that corner's `pixel` and `offset` in sigmas. */
export const CORNER = /* wgsl */ `
  let color: vec4f = vec4f(unpack2x16float(look.z), unpack2x16float(look.w));
  let offset: vec2f = corner * sqrt(max(2.0 * log(max(color.a, 1e-9) / ${MIN_ALPHA}), 0.0));
  let major: vec2f = unpack2x16snorm(place.w);
  let along: vec2f = offset * unpack2x16float(look.x);
  let centre: vec3f = floatsFromBits(place.xyz);
  let pixel: vec2f = centre.xy + along.x * major + along.y * vec2f(-major.y, major.x);
`;

/** From `offset` and `color` to the premultiplied `light`. */
export const SHADE = /* wgsl */ `
  let cover: f32 = min(color.a * exp2(-0.72134752 * dot(offset, offset)), ${MAX_ALPHA});
  let light: vec4f = vec4f(color.rgb, 1.0) * (cover * step(${MIN_ALPHA}, cover));
`;

/** Splats are drawn as instances of this many quads: GPUs fill their lanes badly with just one. */
export const QUADS_PER_INSTANCE = 1024;

export function quadIndices() {
  const corners = [0, 1, 2, 2, 1, 3];
  const indices = new Uint16Array(6 * QUADS_PER_INSTANCE);
  return indices.map((_, index) => 4 * Math.floor(index / 6) + corners[index % 6]);
}
