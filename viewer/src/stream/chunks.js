// A worker's part in streaming: it keeps the images of the SOGs that it last used, which take some
// 24 bytes a row at any SH degree, and packs only the rows that are asked for.

/** @import { Table } from "../formats/table.js" */
/** @import { Range } from "../formats/lod-meta.js" */
/** @import { FileRef } from "../loading/files.js" */
import { pack } from "../formats/pack.js";
import { readTable } from "../formats/read.js";
import { sourceOf } from "../loading/files.js";

/** By name, from the least recently used. @type {Map<string, Table>} */
const tables = new Map();

/** @param {FileRef} file @param {Range[]} ranges @param {number} keptRows */
export async function packRanges(file, ranges, keptRows) {
  const table = tables.get(file.name) ?? (await readTable(await sourceOf(file)));
  tables.delete(file.name);
  const packed = [];
  for (const { offset, count } of ranges) {
    if (offset + count > table.count)
      throw new Error("it holds fewer Gaussians than its index says");
    /** @type {Table["fill"]} */
    const fill = (rows, start, length) => table.fill(rows, offset + start, length);
    packed.push(await pack({ ...table, count, fill }, () => {}));
  }
  tables.set(file.name, table);
  let rows = [...tables.values()].reduce((sum, { count }) => sum + count, 0);
  for (const [name, { count }] of tables) {
    if (rows <= keptRows) break;
    tables.delete(name);
    rows -= count;
  }
  return packed;
}
