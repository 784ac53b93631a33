// A model as the page has it, cleaned and perhaps resized, as a file.

/** @import { Packed } from "../core/packed.js" */
/** @import { Table } from "./table.js" */
import { Resizer } from "../core/elastic.js";
import { fromHalf, harmonicGroups, unpackRow } from "../core/packed.js";
import { pack } from "./pack.js";
import { COLOR, rowLength, toLogit } from "./table.js";
import { writePly } from "./write-ply.js";
import { writeSkz } from "./write-skz.js";

/**
 * @typedef {object} Changes
 * @property {"ply" | "skz"} format
 * @property {Uint8Array} keep Non-zero for each row to write.
 * @property {number} [count] The size at which an elastic model is to be fixed.
 * @property {string[]} comments Each replaces the file's with the same words before the colon.
 */

/** @param {Table} table @param {Changes} changes @param {(fraction: number) => void} report */
export async function writeModel(table, { format, keep, count = table.count, comments }, report) {
  const nameOf = (/** @type {string} */ comment) => comment.split(":")[0].toLowerCase();
  const replaced = new Set(comments.map(nameOf));
  const lines = [
    ...(table.turn ? [`Turn: ${table.turn.join(" ")}`] : []),
    ...table.place.filter((comment) => !replaced.has(nameOf(comment))),
    ...comments,
  ];
  const sized = count < table.count ? resized(table, await pack(table, () => {}), count) : table;
  return (format === "ply" ? writePly : writeSkz)(sized, keep, lines, report);
}

/** The rows that the renderers draw at a count.
 * @param {Table} table @param {Packed} packed @param {number} count @returns {Table} */
function resized(table, packed, count) {
  new Resizer(packed, packed.levels ?? []).adjustTo(count);
  const [width, halvesPerRow] = [rowLength(packed.degree), 8 * harmonicGroups(packed.degree)];
  const halves = new Uint16Array(packed.harmonics.buffer);
  /** @type {Table["fill"]} */
  const fill = (rows, start, length) => {
    for (let row = start, at = 0; row < start + length; row++, at += width) {
      const { centre, scales, quaternion, opacity } = unpackRow(packed, row);
      const turn = quaternion.map((part) => part / 32767);
      rows.set([...centre, ...scales.map(Math.log), ...turn, toLogit(opacity)], at);
      for (let k = 0; k < width - COLOR; k++)
        rows[at + COLOR + k] = fromHalf(halves[row * halvesPerRow + k]);
    }
  };
  return { ...table, count, fill, skz: undefined };
}
