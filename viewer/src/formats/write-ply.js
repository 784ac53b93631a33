/** @import { Table } from "./table.js" */
import { numbered, restNames } from "./ply-file.js";
import { blocksOf, restCount } from "./table.js";

/**
 * The kept rows, exactly as they were decoded, in the original 3DGS layout.
 * @param {Table} table @param {Uint8Array} keep Non-zero for each row to write.
 * @param {string[]} comments @param {(fraction: number) => void} report
 */
export async function writePly(table, keep, comments, report) {
  const rest = restCount(table.degree);
  const [xyz, dc] = [["x", "y", "z"], numbered("f_dc", 3)];
  const shape = [...numbered("scale", 3), ...numbered("rot", 4)];
  const decoded = [...xyz, ...shape, "opacity", ...dc, ...restNames(rest, rest)];
  const names = [
    ...xyz,
    "nx",
    "ny",
    "nz",
    ...dc,
    ...numbered("f_rest", 3 * rest),
    "opacity",
    ...shape,
  ];
  const columns = names.map((name) => decoded.indexOf(name));
  const parts = [];
  let total = 0;
  for await (const { rows, start, count } of blocksOf(table)) {
    const written = new Float32Array(count * names.length);
    let end = 0;
    for (let row = 0; row < count; row++) {
      if (!keep[start + row]) continue;
      for (const column of columns)
        written[end++] = column < 0 ? 0 : rows[row * decoded.length + column];
      total++;
    }
    parts.push(new Blob([written.subarray(0, end)]));
    report((start + count) / table.count);
  }
  const header = [
    "ply",
    "format binary_little_endian 1.0",
    ...(table.antialiased ? ["comment SplatRenderMode: mip"] : []),
    ...(table.offset.some(Boolean) ? [`comment Offset: ${table.offset.join(" ")}`] : []),
    ...(table.background.some(Boolean)
      ? [`comment Background: ${table.background.join(" ")}`]
      : []),
    ...comments.map((comment) => `comment ${comment}`),
    `element vertex ${total}`,
    ...names.map((name) => `property float ${name}`),
    "end_header\n",
  ];
  return new Blob([header.join("\n"), ...parts]);
}
