// Which level each leaf of a streamed scene should show, for a view and a budget of Gaussians.
// Detail is spread evenly over the screen: every leaf's Gaussians lie about as many pixels apart.

/** @import { Matrix } from "../core/algebra.js" */
/** @import { View } from "../core/view.js" */
/** @import { Leaf } from "../formats/lod-meta.js" */
import {
  add,
  clamp,
  column,
  invert,
  length,
  multiply,
  scale,
  subtract,
  transform,
} from "../core/algebra.js";

/** Gaussians closer together than this many pixels add nothing that can be seen. */
const FINEST_SPACING = 1 / 3;
const COARSEST_SPACING = 1e7;

/** How many pixels wide each leaf looks. Outside the view that is reduced, but not to nothing, so
 * that turning shows no gaps. @param {Leaf[]} leaves @param {Matrix} matrix @param {View} view */
export function apparentSizes(leaves, matrix, view) {
  const toCamera = multiply(view.worldToCamera, matrix);
  const [eye, stretch] = [column(invert(toCamera), 3), length(column(toCamera, 0))];
  const halfDiagonal = Math.hypot(view.width / view.fx, view.height / view.fy) / 2;
  return leaves.map(({ low, high }) => {
    const [x, y, z] = subtract(high, low);
    const [side, radius] = [Math.sqrt(x * y + y * z + z * x), Math.hypot(x, y, z) / 2];
    const centre = transform(toCamera, scale(add(low, high), 0.5));
    const sideways = Math.hypot(centre[0], centre[1]);
    if (view.orthographic) {
      const outside = Math.max((sideways - stretch * radius) / halfDiagonal - 1, 0);
      return (view.fx * stretch * side) / (1 + 4 * outside);
    }
    const nearest = eye.map((value, axis) => clamp(value, low[axis], high[axis]));
    const distance = Math.max(length(subtract(nearest, eye)), 0.05 * radius);
    const reach =
      distance > 0.05 * radius ? Math.atan((stretch * radius) / length(centre)) : Math.PI;
    const outside = Math.max(Math.atan2(sideways, centre[2]) - reach - Math.atan(halfDiagonal), 0);
    return (view.fx * side) / distance / (1 + 4 * outside) || 0;
  });
}

/** In pixels, as if the Gaussians covered a surface.
 * @param {Leaf} leaf @param {number} size @param {number} level */
export const spacingOf = (leaf, size, level) => size / Math.sqrt(leaf.ranges[level].count || 0.25);

/** The finest even choice that fits. The coarsest level is drawn whatever the budget.
 * @param {Leaf[]} leaves @param {number[]} sizes @param {number} budget */
export function chooseLevels(leaves, sizes, budget) {
  /** @param {number} spacing */
  const levelsFor = (spacing) =>
    leaves.map((leaf, k) => {
      let level = leaf.ranges.length - 1;
      while (level > 0 && spacingOf(leaf, sizes[k], level) > spacing) level--;
      return level;
    });
  /** @param {number} spacing */
  const fits = (spacing) =>
    levelsFor(spacing).reduce((sum, level, k) => sum + leaves[k].ranges[level].count, 0) <= budget;
  let [fine, coarse] = [FINEST_SPACING, COARSEST_SPACING];
  if (fits(fine)) return levelsFor(fine);
  while (coarse > 1.005 * fine) {
    const middle = Math.sqrt(fine * coarse);
    if (fits(middle)) coarse = middle;
    else fine = middle;
  }
  return levelsFor(coarse);
}
