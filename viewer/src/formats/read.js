// Choosing the reader from a file's content.

/** @import { Source, Table } from "./table.js" */
import { InputError } from "../core/errors.js";
import { bytesOf, decodeText } from "./bytes.js";
import { readKsplat } from "./ksplat.js";
import { readPly } from "./ply.js";
import { readSkz } from "./skz.js";
import { readSog, readZippedSog } from "./sog.js";
import { readSplat } from "./splat.js";
import { readSpz } from "./spz.js";
import { unsupported } from "./table.js";

/** @param {Source} source @returns {Promise<Table>} */
export async function readTable(source) {
  const { name, blob } = source;
  if (!blob.size) throw new Error("it is empty");
  const bytes = await bytesOf(blob, 0, Math.min(blob.size, 256));
  const start = decodeText(bytes);
  const suffix = name.toLowerCase().match(/\.[^.]*$/)?.[0] ?? "";
  if (/^\s*ply\s/i.test(start)) return readPly(source);
  if (start.startsWith("NGSP") || bytes.subarray(0, 3).join() === "31,139,8")
    return readSpz(source);
  if (start.startsWith("SKZ\x1a")) return readSkz(source);
  if (start.startsWith("PK\x03\x04")) return readZippedSog(source);
  if (suffix === ".ksplat") return readKsplat(source);
  if (suffix === ".splat") return readSplat(source);
  if (/^\s*\{\s*"/.test(start)) return readSog(source);
  if (start.startsWith("version https://git-lfs")) {
    throw new InputError(name, "is a Git LFS pointer, not the file itself", "Run git lfs pull");
  }
  if ([".ply", ".spz", ".sog", ".skz"].includes(suffix)) {
    throw new Error(`it does not begin as a ${suffix} file does`);
  }
  if ([".safetensors", ".csv"].includes(suffix)) throw unsupported(name, `a ${suffix} file`);
  const remedy = "Open a .ply, .splat, .ksplat, .spz, .sog or .skz file, or a lod-meta.json";
  throw new InputError(name, "is not in a splat format that the viewer reads", remedy);
}
