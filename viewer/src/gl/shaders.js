import { moveShader } from "../core/clip.js";
import {
  CORNER,
  LAYER_FIELDS,
  PROJECT,
  QUADS_PER_INSTANCE,
  RECORD,
  SHADE,
  unpackShader,
} from "../core/footprint.js";
import { colorExpression, halfInGroups } from "../core/harmonics.js";
import { harmonicGroups } from "../core/packed.js";

const GLSL_NAMES = {
  f32: "float",
  vec2f: "vec2",
  vec3f: "vec3",
  vec4f: "vec4",
  u32: "uint",
  vec3u: "uvec3",
  vec4u: "uvec4",
  mat3x3f: "mat3",
  mat4x4f: "mat4",
  floatsFromBits: "uintBitsToFloat",
  bitsFromFloats: "floatBitsToUint",
  pack2x16float: "packHalf2x16",
  pack2x16snorm: "packSnorm2x16",
  unpack2x16float: "unpackHalf2x16",
  unpack2x16snorm: "unpackSnorm2x16",
  unpack2x16unorm: "unpackUnorm2x16",
};

/** A whole shader, from GLSL in which the statements of core/footprint.js may stand. @param {string} text */
const shader = (text) => `#version 300 es
precision highp float;
precision highp int;
precision highp usampler2D;
${Object.entries(GLSL_NAMES)
  .map((names) => `#define ${names.join(" ")}`)
  .join("\n")}
uvec4 item(usampler2D table, int index) {
  int width = textureSize(table, 0).x;
  return texelFetch(table, ivec2(index % width, index / width), 0);
}
${text.replace(/\b(?:let|var) (\w+): (\w+)/g, "$2 $1")}`;

export const FILL_VIEWPORT = shader(`
void main() { gl_Position = vec4(vec2((gl_VertexID << 1) & 2, gl_VertexID & 2) * 2.0 - 1.0, 0.0, 1.0); }`);

/** Each fragment projects one row. A record of zeros draws nothing.
 * @param {number} stored The layer's SH degree. @param {number} degree The degree that is drawn.
 * @param {boolean} moves */
export const projectShader = (stored, degree, moves) =>
  shader(`
layout(std140) uniform Layer { ${LAYER_FIELDS.map(([name, type]) => `${type} ${name};`).join(" ")} } layer;
uniform usampler2D geometry, colors, states${moves ? ", motion" : ""};
uniform ivec3 run; // The layer's first line, the slots in a line, and the layer's rows.
layout(location = 0) out uvec4 placeOut;
layout(location = 1) out uvec4 lookOut;

void main() {
  placeOut = lookOut = uvec4(0u);
  int row = (int(gl_FragCoord.y) - run.x) * run.y + int(gl_FragCoord.x);
  if (row >= run.z) { return; }
  uvec4 head = item(geometry, 2 * row), tail = item(geometry, 2 * row + 1);
  uint state = (item(states, row >> 2).x >> (8 * (row & 3))) & 255u;
  ${unpackShader(moves ? moveShader((k) => `item(motion, 4 * row + ${k})`) : "")}
  ${PROJECT}
  ${Array.from({ length: harmonicGroups(degree) }, (_, k) => `uvec4 group${k} = item(colors, row * ${harmonicGroups(stored)} + ${k});`).join("\n")}
  vec3 color = ${colorExpression(degree, halfInGroups("unpackHalf2x16"))};
  ${RECORD}
  placeOut = place;
  lookOut = look;
}`);

export const SPLAT_CORNER = shader(`
uniform usampler2D order, places, looks;
uniform ivec3 screen; // Width, height and the number of quads.
out vec2 cornerOffset;
flat out vec4 cornerColor;

void main() {
  int quad = gl_InstanceID * ${QUADS_PER_INSTANCE} + (gl_VertexID >> 2);
  gl_Position = vec4(0.0, 0.0, 2.0, 1.0);
  if (quad >= screen.z) { return; }
  int slot = int(item(order, quad).x);
  uvec4 look = item(looks, slot);
  if (look.x == 0u) { return; }
  uvec4 place = item(places, slot);
  vec2 corner = vec2(gl_VertexID & 1, (gl_VertexID >> 1) & 1) * 2.0 - 1.0;
  ${CORNER}
  gl_Position = vec4((2.0 * pixel / vec2(screen.xy) - 1.0) * vec2(1.0, -1.0), 0.0, 1.0);
  cornerOffset = offset;
  cornerColor = color;
}`);

export const SPLAT_PIXEL = shader(`
in vec2 cornerOffset;
flat in vec4 cornerColor;
out vec4 result;

void main() {
  vec2 offset = cornerOffset;
  vec4 color = cornerColor;
  ${SHADE}
  result = light;
}`);

export const PRESENT = shader(`
uniform highp sampler2D picture;
out vec4 result;
void main() { result = vec4(texelFetch(picture, ivec2(gl_FragCoord.xy), 0).rgb, 1.0); }`);
