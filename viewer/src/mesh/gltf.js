// The triangles of a glTF scene, with its nodes' transforms applied.

/** @import { Accessor, Node, Primitive as Part } from "@gltf-transform/core" */
/** @import { Matrix, Vector } from "../core/algebra.js" */
/** @import { Source } from "../formats/table.js" */
/** @import { Material } from "./materials.js" */
import { Logger, WebIO } from "@gltf-transform/core";
import { column, invert, subtract, translation } from "../core/algebra.js";
import { InputError } from "../core/errors.js";
import { bytesOf } from "../formats/bytes.js";
import { unsupported } from "../formats/table.js";
import { materialReader } from "./materials.js";

/** @typedef {{ vertices: Float32Array<ArrayBuffer>, indices: Uint32Array<ArrayBuffer>, material: Material }} Primitive */

/**
 * @typedef {object} Mesh
 * @property {Primitive[]} primitives
 * @property {Matrix} matrix From the vertices to the world.
 * @property {boolean} visible
 * @property {Vector[]} bounds The lowest and the highest corner of the vertices.
 */

/** Position, normal (zero if there is none), texture coordinates and RGBA. */
export const VERTEX_FLOATS = 12;
const [TRIANGLES, STRIP, FAN] = [4, 5, 6];
const READABLE = /^(KHR_materials_\w+|KHR_mesh_quantization|KHR_lights_punctual|EXT_texture_webp)$/;

/** @param {Source} source @returns {Promise<Mesh>} */
export async function readMesh(source) {
  const { root, unlit } = await openGltf(source);
  /** @type {Set<Node>} */
  const nodes = new Set();
  (root.getDefaultScene() ?? root.listScenes()[0])?.traverse((node) => nodes.add(node));

  const materialOf = materialReader(unlit);
  /** @type {Primitive[]} */
  const primitives = [];
  /** Vertices are kept relative to the first mesh, which may be too far out for float32. @type {Vector | undefined} */
  let origin;
  for (const node of nodes) {
    const matrix = [...node.getWorldMatrix()];
    for (const part of node.getMesh()?.listPrimitives() ?? []) {
      const [mode, positions] = [part.getMode(), part.getAttribute("POSITION")];
      if (![TRIANGLES, STRIP, FAN].includes(mode) || !positions) continue;
      origin ??= column(matrix, 3);
      const placed = matrix.toSpliced(12, 3, ...subtract(column(matrix, 3), origin));
      const material = await materialOf(part.getMaterial());
      const vertices = verticesOf(part, positions, material.uvSet, placed);
      const indices = triangles(mode, part.getIndices()?.getArray(), positions.getCount());
      if (indices.length) primitives.push({ vertices, indices, material });
    }
  }
  if (!origin || !primitives.length)
    throw new InputError(source.name, "holds no triangles", "Open a mesh");
  return { primitives, matrix: translation(origin), visible: true, bounds: boundsOf(primitives) };
}

/** The two extensions that change the picture are applied here, which spares a second library.
 * @param {Source} source */
async function openGltf(source) {
  const io = Object.assign(new WebIO().setLogger(new Logger(Logger.Verbosity.SILENT)), {
    resolve: (/** @type {string} */ _, /** @type {string} */ uri) => decodeURIComponent(uri),
    readURI: async (/** @type {string} */ path) =>
      bytesOf(path ? await source.sibling(path) : source.blob),
  });
  const { json, resources } = await io.readAsJSON("");
  if (json.extensionsUsed?.includes("KHR_gaussian_splatting"))
    throw unsupported(source.name, "a glTF of splats");
  const needed = json.extensionsRequired?.find((name) => !READABLE.test(name));
  if (needed)
    throw new InputError(source.name, `needs ${needed}`, "Export it without that extension");
  const children = json.nodes?.flatMap((node) => node.children ?? []) ?? [];
  const roots = json.scenes?.[json.scene ?? 0]?.nodes ?? [];
  if (new Set([...children, ...roots]).size < children.length + roots.length)
    throw new Error("a node has two parents");
  for (const texture of json.textures ?? [])
    Object.assign(texture, texture.extensions?.EXT_texture_webp);
  const root = (
    await io.readJSON({ json: { ...json, extensionsRequired: [] }, resources })
  ).getRoot();
  const unlit = root
    .listMaterials()
    .filter((_, k) => json.materials?.[k].extensions?.KHR_materials_unlit);
  return { root, unlit };
}

/** @param {Part} part @param {Accessor} positions @param {number} uvSet @param {Matrix} m */
function verticesOf(part, positions, uvSet, m) {
  const [normals, uvs, colors] = ["NORMAL", `TEXCOORD_${uvSet}`, "COLOR_0"].map((name) =>
    part.getAttribute(name),
  );
  const [p, n, uv, color, inverse] = [[0, 0, 0], [0, 0, 0], [0, 0], [1, 1, 1, 1], invert(m)];
  const vertices = new Float32Array(positions.getCount() * VERTEX_FLOATS);
  for (let row = 0, at = 0; at < vertices.length; row++, at += VERTEX_FLOATS) {
    positions.getElement(row, p);
    normals?.getElement(row, n);
    for (let axis = 0; axis < 3; axis++) {
      const i = 4 * axis;
      vertices[at + axis] = m[axis] * p[0] + m[axis + 4] * p[1] + m[axis + 8] * p[2] + m[axis + 12];
      vertices[at + 3 + axis] =
        inverse[i] * n[0] + inverse[i + 1] * n[1] + inverse[i + 2] * n[2] || 0;
    }
    vertices.set(uvs?.getElement(row, uv) ?? uv, at + 6);
    vertices.set(colors?.getElement(row, color) ?? color, at + 8);
  }
  return vertices;
}

/** @param {number} mode @param {ArrayLike<number> | null | undefined} listed @param {number} vertexCount */
function triangles(mode, listed, vertexCount) {
  const length = listed?.length ?? vertexCount;
  const count = mode === TRIANGLES ? Math.floor(length / 3) : Math.max(length - 2, 0);
  return new Uint32Array(3 * count).map((_, k) => {
    const position =
      mode === TRIANGLES ? k : mode === FAN && k % 3 === 0 ? 0 : Math.floor(k / 3) + (k % 3);
    const index = listed ? listed[position] : position;
    if (index >= vertexCount) throw new Error("an index names no vertex");
    return index;
  });
}

/** @param {Primitive[]} primitives */
function boundsOf(primitives) {
  const [low, high] = [Infinity, -Infinity].map((start) => [start, start, start]);
  for (const { vertices } of primitives) {
    for (let at = 0; at < vertices.length; at += VERTEX_FLOATS) {
      for (let axis = 0; axis < 3; axis++) {
        low[axis] = Math.min(low[axis], vertices[at + axis]);
        high[axis] = Math.max(high[axis], vertices[at + axis]);
      }
    }
  }
  if (![...low, ...high].every(Number.isFinite)) throw new Error("its positions are not finite");
  return [low, high];
}
