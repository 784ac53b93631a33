// Arithmetic on a few thousand points.

/** @import { Vector } from "./algebra.js" */

/** @param {ArrayLike<number>} values @param {number} fraction */
export function quantile(values, fraction) {
  return Float64Array.from(values).sort()[Math.round(fraction * (values.length - 1))];
}

/** @type {<T>(items: T[], most: number) => T[]} */
export const thinned = (items, most) =>
  items.filter((_, index) => index % Math.ceil(items.length / most) === 0);
/** @type {(a: Vector, b: Vector) => number} */
export const distance2 = (a, b) => (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2;
/** @type {(values: number[]) => number} */
export const sum = (values) => values.reduce((total, value) => total + value, 0);
