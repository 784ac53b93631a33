// The coordinates that a model is measured in, and setting their scale and their level.

/** @import { Vector } from "../../core/algebra.js" */
/** @import { Attributes } from "../../core/packed.js" */
/** @import { Calibration, Similarity } from "../../core/survey.js" */
import {
  add,
  column,
  cross,
  dot,
  invert,
  length,
  normalize,
  rotation,
  scale,
  subtract,
  transform,
} from "../../core/algebra.js";
import { InputError } from "../../core/errors.js";
import { IDENTITY, matrixOf, toCapture } from "../../core/survey.js";

/**
 * A geo-reference, from `page_map` in splatkit/exporting/calibration.py.
 * @typedef {object} MapReference
 * @property {Similarity} start From the capture to east, north and up.
 * @property {number | null} metres The length of its unit.
 * @property {{ crs: string, origin: Vector }} [place] A shared page may leave it out.
 */

export const Z = [0, 0, 1];
/** Three points must lie this share of their span off a line. */
const LEAST_WIDTH = 0.05;
const EPSG = /^(?:(?:crs|srs|projection)\W+)*epsg\W*([1-9]\d*)$/i;
const [EARTH_CENTRED, UTM] = ["4978", /^(32[67]([0-5]\d|60)|258[23]\d)$/];
const FAR = 1e4;

/** The map that a file's comments or its offset put it on.
 * @param {Attributes} attributes @returns {MapReference | null} */
export function mapOf(attributes) {
  const code = attributes.place.map((comment) => comment.match(EPSG)?.[1]).find(Boolean);
  const matrix = toCapture(attributes);
  const [east, north, height] = column(matrix, 3);
  const isLevel = !attributes.up || normalize(transform(matrix, attributes.up, 0))[2] > 0.98;
  const isFar = Math.hypot(east, north) > FAR && Math.abs(height) < FAR && isLevel;
  if (code === EARTH_CENTRED || !(code || isFar)) return null;
  const place = { crs: code ? `EPSG:${code}` : "", origin: [0, 0, 0] };
  return { start: IDENTITY, metres: UTM.test(code ?? "") ? 1 : null, place };
}

export class Frame {
  /** @param {Calibration | null} calibration @param {MapReference | null} map */
  constructor(calibration, map) {
    const { start = IDENTITY, metres = null } = map ?? {};
    /** @type {Calibration} */
    this.calibration = calibration ?? {
      ...start,
      scaled: false,
      levelled: false,
      on_map: Boolean(map),
      metres,
    };
    this.matrix = matrixOf(this.calibration);
    this.place = this.calibration.on_map ? map?.place : undefined;
  }

  /** In the capture's coordinates, where a map or three points have told. */
  get up() {
    const { levelled, on_map } = this.calibration;
    return levelled || on_map ? normalize(transform(invert(this.matrix), Z, 0)) : null;
  }

  /** A point of the capture's, as it is reported. @param {Vector} point */
  coordinates(point) {
    return add(transform(this.matrix, point), this.place?.origin ?? [0, 0, 0]);
  }

  /** With two points a known length apart. On a map, the first stays where it is.
   * @param {Vector[]} points @param {number} known In metres, or else in the map's unknown unit.
   * @returns {Calibration} */
  scaled(points, known) {
    const [a, b] = points.map((point) => transform(this.matrix, point));
    const { on_map } = this.calibration;
    const metres = on_map ? this.calibration.metres : 1;
    const factor = known / (metres ?? 1) / length(subtract(a, b));
    if (!(Math.abs(Math.log10(factor * this.calibration.scale)) < 12))
      throw new InputError("The scale", "cannot be set so", "Give a length between two places");
    const pivot = on_map ? a : [0, 0, 0];
    const next = this.#followedBy({ ...IDENTITY, scale: factor }, pivot, pivot);
    return { ...next, scaled: true, metres };
  }

  /** With three points at one height. Off a map, the first becomes the origin, the second lies
   * along x, and up is the side of `eye`. On a map, their middle stays where it is.
   * @param {Vector[]} points @param {Vector} eye @returns {Calibration} */
  levelled(points, eye) {
    const [a, b, c, above] = [...points, eye].map((point) => transform(this.matrix, point));
    const sides = [subtract(b, a), subtract(c, a), subtract(c, b)];
    const across = cross(sides[0], sides[1]);
    if (!(length(across) > LEAST_WIDTH * Math.max(...sides.map(length)) ** 2))
      throw new InputError("The three points", "lie nearly in a line", "Spread them out");
    const { on_map } = this.calibration;
    const isUp = dot(across, on_map ? Z : subtract(above, a)) > 0;
    const normal = scale(normalize(across), isUp ? 1 : -1);
    const tilt = normal[2] < -1 + 1e-12 ? [0, 1, 0, 0] : [1 + normal[2], ...cross(normal, Z)];
    const [x, y] = transform(rotation(tilt), sides[0], 0);
    const half = on_map ? 0 : -Math.atan2(y, x) / 2;
    const turn = { ...IDENTITY, rotation: product([Math.cos(half), 0, 0, Math.sin(half)], tilt) };
    const middle = scale(add(add(a, b), c), 1 / 3);
    const next = on_map
      ? this.#followedBy(turn, middle, middle)
      : this.#followedBy(turn, a, [0, 0, 0]);
    return { ...next, levelled: true };
  }

  /** Then scaled and turned about `pivot`, which moves to `end`.
   * @param {Similarity} step @param {Vector} pivot @param {Vector} end */
  #followedBy(step, pivot, end) {
    const old = this.calibration;
    return {
      ...old,
      scale: step.scale * old.scale,
      rotation: product(step.rotation, old.rotation),
      shift: add(transform(matrixOf(step), subtract(old.shift, pivot), 0), end),
    };
  }
}

/** The rotation `second`, then `first`. @param {Vector} first @param {Vector} second */
function product([w, ...u], [s, ...v]) {
  return normalize([w * s - dot(u, v), ...add(add(cross(u, v), v, w), u, s)]);
}
