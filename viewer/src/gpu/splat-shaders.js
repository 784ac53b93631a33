import {
  CORNER,
  LAYER_FIELDS,
  PROJECT,
  QUADS_PER_INSTANCE,
  RECORD,
  SHADE,
} from "../core/footprint.js";
import { bindings } from "./device.js";
import { CULLED, SUMMARY } from "./sort-shaders.js";

export const PROJECT_THREADS = 256;

/**
 * How the projection reads a layer's buffers.
 * @typedef {object} Decoder
 * @property {string} word The type of an element of `geometry` and of `colors`.
 * @property {boolean} [moves] Whether there is a fourth buffer, `motion`.
 * @property {string} unpack Statements that set `centre`, `alpha`, `shape` and `selected` for `row`.
 * @property {string} color Statements that set `color` as seen along `d`.
 */

const COMMON = /* wgsl */ `
struct Record { place: vec4u, look: vec4u }
fn floatsFromBits(bits: vec3u) -> vec3f { return bitcast<vec3f>(bits); }
fn bitsFromFloats(values: vec3f) -> vec3u { return bitcast<vec3u>(values); }`;

/** Writes a key for every row of a run, and a record for each that shows. @param {Decoder} decoder */
export const projectShader = ({ word, moves, unpack, color }) => /* wgsl */ `${COMMON}
struct Layer {
  ${LAYER_FIELDS.map(([name, type]) => `${name}: ${type},`).join("\n")}
  firstRow: u32, firstSlot: u32, firstRecord: u32, count: u32,
}
${bindings(
  "var<uniform> layer: Layer",
  `var<storage> geometry: array<${word}>`,
  `var<storage> colors: array<${word}>`,
  "var<storage> states: array<u32>",
  ...(moves ? ["var<storage> motion: array<vec4u>"] : []),
  "var<storage, read_write> keys: array<u32>",
  "var<storage, read_write> records: array<Record>",
)}
var<private> key = ${CULLED};

fn project(index: u32) {
  let row = layer.firstRow + index;
  ${unpack}
  ${PROJECT}
  ${color}
  ${RECORD}
  records[layer.firstRecord + index] = Record(place, look);
  key = place.z ^ select(0x80000000u, 0xffffffffu, point.z < 0.0);
}

@compute @workgroup_size(${PROJECT_THREADS})
fn main(@builtin(global_invocation_id) id: vec3u) {
  if (id.x >= layer.count) { return; }
  project(id.x);
  keys[layer.firstSlot + id.x] = key;
}`;

/** Draws the records from far to near. @param {number} pages @param {number} pageSlots */
export function drawShader(pages, pageSlots) {
  const numbers = [...Array(pages).keys()];
  return /* wgsl */ `${COMMON}
${SUMMARY}
struct Screen { size: vec2f, depth: vec2f, orthographic: f32 }
${bindings(
  "var<uniform> screen: Screen",
  "var<storage> summary: Summary",
  "var<storage> order: array<u32>",
  ...numbers.map((page) => `var<storage> page${page}: array<Record>`),
)}
struct Corner {
  @builtin(position) position: vec4f,
  @location(0) @interpolate(linear) offset: vec2f,
  @location(1) @interpolate(flat) color: vec4f,
}

fn recordAt(slot: u32) -> Record {
  ${numbers
    .slice(0, -1)
    .map(
      (page) =>
        `if (slot < ${(page + 1) * pageSlots}u) { return page${page}[slot - ${page * pageSlots}u]; }`,
    )
    .join("\n")}
  return page${pages - 1}[slot - ${(pages - 1) * pageSlots}u];
}

@vertex
fn vertex(@builtin(instance_index) instance: u32, @builtin(vertex_index) index: u32) -> Corner {
  let quad = instance * ${QUADS_PER_INSTANCE}u + (index >> 2u);
  if (quad >= summary.count) { return Corner(vec4f(0.0, 0.0, 2.0, 1.0), vec2f(), vec4f()); }
  let record = recordAt(order[summary.count - 1u - quad]);
  let place = record.place;
  let look = record.look;
  let corner = vec2f(vec2u(index, index >> 1u) & vec2u(1u)) * 2.0 - 1.0;
  ${CORNER}
  let deeper = dot(offset, unpack2x16float(look.y));
  let depth = select(
    screen.depth.x + screen.depth.y / centre.z * (1.0 - deeper),
    screen.depth.x * (centre.z + abs(centre.z) * deeper) + screen.depth.y,
    screen.orthographic > 0.0);
  let position = (2.0 * pixel / screen.size - 1.0) * vec2f(1.0, -1.0);
  return Corner(vec4f(position, saturate(depth), 1.0), offset, color);
}

@fragment
fn fragment(corner: Corner) -> @location(0) vec4f {
  let offset = corner.offset;
  let color = corner.color;
  ${SHADE}
  return light;
}`;
}
