// The index of PlayCanvas's streamed SOG: a tree of boxes, whose leaves each name some rows of a
// SOG for every level of detail. Levels replace one another, and level 0 is the finest.

/** @import { Vector } from "../core/algebra.js" */
import { fromComments, unsupported } from "./table.js";

/** @typedef {{ file: string, offset: number, count: number }} Range */
/** @typedef {{ low: Vector, high: Vector, ranges: Range[] }} Leaf `ranges` has one for each level. */
/** @typedef {{ bound: { min: Vector, max: Vector }, children?: Node[], lods?: Record<string, Lod> }} Node */
/** @typedef {{ file: number, offset?: number, count: number }} Lod */

/** Where a leaf has nothing at a level. @type {Range} */
const NOTHING = { file: "", offset: 0, count: 0 };

/** @param {string} name */
export const isStreamed = (name) => /lod-meta\.json$/i.test(name);

/** The leaves come depth first, so neighbours in the list are neighbours in space.
 * @param {string} name @param {string} text */
export function readLodMeta(name, text) {
  const { version = 1, tree, filenames, environment, comments, model } = JSON.parse(text);
  if (version !== 1) throw unsupported(name, `a streamed SOG of version ${version}`);
  if (!tree || !Array.isArray(filenames)) throw new Error("it lacks its tree or its file names");

  /** @param {Node} node @returns {Node[]} */
  const leavesOf = (node) => node.children?.flatMap(leavesOf) ?? [node];
  /** @param {Lod | undefined} lod @returns {Range} */
  const rangeOf = (lod) => {
    if (!lod?.count) return NOTHING;
    const { offset = 0, count } = lod;
    const file = filenames[lod.file];
    if (typeof file !== "string" || ![offset, count].every((n) => Number.isInteger(n) && n >= 0))
      throw new Error("a leaf names rows that do not exist");
    return { file, offset, count };
  };
  const nodes = leavesOf(tree);
  const levels = [...new Set(nodes.flatMap(({ lods = {} }) => Object.keys(lods)))]
    .filter((level) => nodes.some(({ lods }) => lods?.[level]?.count))
    .sort((a, b) => Number(a) - Number(b));
  /** @type {Leaf[]} */
  const leaves = nodes.map(({ bound, lods }) => {
    const corners = [bound?.min, bound?.max].flat();
    if (corners.length !== 6 || !corners.every(Number.isFinite))
      throw new Error("a leaf has no bounds");
    return { low: bound.min, high: bound.max, ranges: levels.map((l) => rangeOf(lods?.[l])) };
  });
  return {
    leaves,
    coarsest: levels.length - 1,
    /** A SOG that is always drawn, such as the sky. @type {string | undefined} */
    environment: environment || undefined,
    /** Where the index has no comments, those of its files hold. */
    attributes: comments && fromComments(comments),
    antialiased: model === "antialiased",
  };
}
