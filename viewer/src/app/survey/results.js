// What a mark measures, as numbers, as a line of text and as a table.

/** @import { Vector } from "../../core/algebra.js" */
/** @import { Mark } from "../../core/survey.js" */
/** @import { Frame } from "./frame.js" */
import {
  add,
  clamp,
  cross,
  dot,
  length,
  normalize,
  subtract,
  transform,
} from "../../core/algebra.js";

/** In metres. @type {Record<string, number>} */
export const UNITS = { m: 1, cm: 0.01, mm: 0.001, ft: 0.3048, in: 0.0254 };
/** Each result's power of length. */
const POWERS = {
  distance: 1,
  horizontal: 1,
  "height difference": 1,
  slope: 0,
  area: 2,
  "plan area": 2,
  perimeter: 1,
};
/** @typedef {Partial<Record<keyof typeof POWERS, number>>} Results The first is the main one. */

export class Ruler {
  /** @param {Frame} frame @param {Vector} up In the capture's coordinates.
   * @param {string} unit One of UNITS, for where the frame's is known. @param {number} size Of the scene. */
  constructor(frame, up, unit, size) {
    const { metres, scale } = frame.calibration;
    this.frame = frame;
    this.up = up;
    this.unit = metres ? unit : "units";
    this.factor = metres ? metres / UNITS[unit] : 1;
    // A millimetre, or finer in a small scene.
    const least = metres ? Math.round(3 + Math.log10(UNITS[unit])) : 3;
    this.decimals = clamp(3 - Math.floor(Math.log10(size * scale * this.factor)), least, 12);
    this.axes = frame.place ? ["easting", "northing", "height"] : ["x", "y", "z"];
  }

  /** A map's coordinates keep the map's unit. @param {Vector} point */
  coordinates(point) {
    const [factor, decimals] = this.frame.place ? [1, 3] : [this.factor, this.decimals];
    return this.frame.coordinates(point).map((value) => fixed(value * factor, decimals));
  }

  /** @param {Mark} mark @returns {Results} */
  results({ kind, points }) {
    const { matrix } = this.frame;
    const up = normalize(transform(matrix, this.up, 0));
    const spokes = points.map((point) =>
      transform(matrix, subtract(point, points[0]), 0).map((value) => value * this.factor),
    );
    if (kind === "area") return points.length < 3 ? {} : areaOf(spokes, up);
    if (points.length !== 2) return {};
    const rise = dot(spokes[1], up);
    const [distance, horizontal] = [length(spokes[1]), length(add(spokes[1], up, -rise))];
    if (kind === "height") return { "height difference": rise, horizontal };
    const slope = (Math.atan2(rise, horizontal) * 180) / Math.PI;
    return { distance, horizontal, "height difference": rise, slope };
  }

  /** Each part of what a mark says, as a name and a value. @param {Mark} mark */
  parts(mark) {
    if (mark.kind === "point" || mark.kind === "label")
      return this.coordinates(mark.points[0]).map((value, axis) => [this.axes[axis], value]);
    const results = this.results(mark);
    const parts = Object.entries(results).map(([name, value]) => {
      const power = POWERS[/** @type {"area"} */ (name)];
      const unit = power ? ` ${this.unit}${power === 2 ? "²" : ""}` : "°";
      return [name, fixed(value, power ? this.decimals : 1) + unit];
    });
    return results.perimeter && !("area" in results)
      ? [["no area:", "the outline crosses itself"], ...parts]
      : parts;
  }

  /** @param {Mark} mark */
  text(mark) {
    const parts = this.parts(mark).map((part) => part.join(" "));
    const system = this.frame.place ? this.frame.place.crs : this.unit;
    return parts.join(", ") + (mark.kind === "point" && system ? ` (${system})` : "");
  }

  /** A row for each point, and a mark's results in its first. @param {Mark[]} marks @param {string} separator */
  table(marks, separator) {
    const names = /** @type {"area"[]} */ (Object.keys(POWERS));
    const rows = marks.flatMap((mark) => {
      const results = this.results(mark);
      const values = names.map((name) =>
        name in results ? fixed(results[name] ?? 0, this.decimals) : "",
      );
      return mark.points.map((point, index) => [
        asText(mark.name),
        mark.kind,
        index + 1,
        ...this.coordinates(point),
        ...values.map((value) => (index ? "" : value)),
        this.unit,
        asText(this.frame.place?.crs ?? ""),
      ]);
    });
    const header = ["name", "kind", "point", ...this.axes, ...names, "unit", "crs"];
    return [header, ...rows].map((row) => `${row.join(separator)}\r\n`).join("");
  }
}

/** An outline's area is that of its shadow on the plane where this is largest.
 * @param {Vector[]} corners The first is zero. @param {Vector} up @returns {Results} */
function areaOf(corners, up) {
  const sides = corners.map((corner, k) => [corner, corners[(k + 1) % corners.length]]);
  const perimeter = sides.reduce((sum, [a, b]) => sum + length(subtract(a, b)), 0);
  const fans = sides.map(([a, b]) => cross(a, b));
  const normal = fans.reduce((a, b) => (length(a) > length(b) ? a : b));
  /** @type {(side: Vector[], other: Vector[]) => boolean} */
  const straddles = ([a, b], ends) => {
    const [p, q] = ends.map((end) => dot(cross(subtract(b, a), subtract(end, a)), normal));
    return p * q < 0;
  };
  if (sides.some((a) => sides.some((b) => straddles(a, b) && straddles(b, a))))
    return { perimeter };
  const twice = fans.reduce((sum, fan) => add(sum, fan));
  return { area: length(twice) / 2, "plan area": Math.abs(dot(twice, up)) / 2, perimeter };
}

/** Without a "-0.000". @param {number} value @param {number} decimals */
const fixed = (value, decimals) => Number(value.toFixed(decimals)).toFixed(decimals);

/** A cell that no spreadsheet takes for a formula. @param {string} text */
const asText = (text) => `"${text.replace(/^\s*[-+=@]/, "'$&").replaceAll('"', '""')}"`;
