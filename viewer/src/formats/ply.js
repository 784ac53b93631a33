// Splat PLY, by property name, in the dialects of docs/formats/models.md.

/** @import { Source, Table } from "./table.js" */
import { add } from "../core/algebra.js";
import { InputError } from "../core/errors.js";
import { readCompressedPly } from "./compressed-ply.js";
import { numbered, PlyFile, restNames, storedRest } from "./ply-file.js";
import {
  COLOR,
  colorToSh,
  degreeOf,
  fromComments,
  LOGIT,
  restCount,
  SCALE,
  sigmoid,
  toLogit,
} from "./table.js";

const XYZ = ["x", "y", "z"];
const FLAT_LOG_THICKNESS = -7;

/** @param {Source} source @returns {Promise<Table>} */
export async function readPly({ name, blob }) {
  const ply = await PlyFile.open(blob);
  const vertex = ply.elements.get("vertex");
  const has = (/** @type {string} */ property) => vertex?.properties.has(property) ?? false;
  if (vertex && has("packed_position")) return readCompressedPly(name, ply, vertex);
  if (!vertex || !["scale_0", "rot_0", "f_dc_0"].some(has)) {
    const kind = ply.elements.get("face")?.count ? "mesh" : "point cloud";
    throw new InputError(name, `is a ${kind}, not a Gaussian splat model`, "Open a trained model");
  }
  const red = has("f_dc_0") ? undefined : vertex.properties.get("red");
  const linearOpacity = !has("opacity") && has("opacity_linear");
  const stored = storedRest(vertex);
  const degree = degreeOf(name, stored);
  const names = [
    ...[...XYZ, ...numbered("scale", 3), ...numbered("rot", 4)],
    linearOpacity ? "opacity_linear" : "opacity",
    ...(red ? ["red", "green", "blue"] : numbered("f_dc", 3)),
    ...restNames(stored, restCount(degree)),
  ];
  const missing = names.filter((property) => property !== "scale_2" && !has(property));
  if (missing.length) {
    const cause = `lacks the splat properties ${missing.join(", ")}`;
    throw new InputError(name, cause, "Export it as a standard 3D Gaussian splatting PLY");
  }

  const [flat, filtered] = [!has("scale_2"), has("filter_3d")];
  const precise = vertex.properties.get("x")?.type.size === 8;
  /** @param {number} start @param {number} count @param {string[]} properties */
  const doubles = async (start, count, properties) => {
    const values = new Float64Array(count * properties.length);
    await ply.read(vertex, start, count, properties, values);
    return values;
  };
  const origin = precise
    ? farOrigin(await doubles(0, Math.min(vertex.count, 999), XYZ))
    : [0, 0, 0];
  const attributes = fromComments(ply.comments);
  return {
    ...attributes,
    offset: add(attributes.offset, origin),
    antialiased: attributes.antialiased || filtered,
    count: vertex.count,
    degree,
    async fill(rows, start, count) {
      await ply.read(vertex, start, count, names, rows);
      const centres = precise && (await doubles(start, count, XYZ));
      const filters = filtered && (await doubles(start, count, ["filter_3d"]));
      for (let row = 0, at = 0; row < count; row++, at += names.length) {
        for (let axis = 0; axis < 3; axis++) {
          if (centres) rows[at + axis] = centres[3 * row + axis] - origin[axis];
          if (red) rows[at + COLOR + axis] = colorToSh(rows[at + COLOR + axis] / red.type.largest);
        }
        if (flat) {
          rows[at + SCALE + 2] =
            Math.min(rows[at + SCALE], rows[at + SCALE + 1]) + FLAT_LOG_THICKNESS;
        }
        if (linearOpacity) rows[at + LOGIT] = toLogit(rows[at + LOGIT]);
        if (filters) applyFilter(rows, at, filters[row]);
      }
    },
  };
}

/** The median position, where float32 would be too coarse that far out. @param {Float64Array} centres */
function farOrigin(centres) {
  const median = [0, 1, 2].map((axis) => {
    const values = centres.filter((value, k) => k % 3 === axis && Number.isFinite(value)).sort();
    return Math.round(values[values.length >> 1] ?? 0);
  });
  return Math.hypot(...median) > 1000 ? median : [0, 0, 0];
}

/** Mip-Splatting's smoothing widens a Gaussian and dims it to match.
 * @param {Float32Array} rows @param {number} at @param {number} filter */
function applyFilter(rows, at, filter) {
  let alpha = sigmoid(rows[at + LOGIT]);
  for (let k = at + SCALE; k < at + SCALE + 3; k++) {
    const widened = Math.hypot(Math.exp(rows[k]), filter);
    alpha *= Math.exp(rows[k]) / widened;
    rows[k] = Math.log(widened);
  }
  rows[at + LOGIT] = toLogit(alpha);
}
