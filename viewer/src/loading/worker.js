// The work that must stay off the main thread. client.js is the other end.

/** @import { Range } from "../formats/lod-meta.js" */
/** @import { FileRef } from "./files.js" */
import { blame } from "../core/errors.js";
import { frameSample } from "../core/framing.js";
import { pack } from "../formats/pack.js";
import { readTable } from "../formats/read.js";
import { writeModel } from "../formats/write.js";
import { DepthSorter } from "../gl/depth-sorter.js";
import { readMesh } from "../mesh/gltf.js";
import { packRanges } from "../stream/chunks.js";
import { sourceOf } from "./files.js";

const sorter = new DepthSorter();
/** @param {number} fraction */
const report = (fraction) => postMessage({ fraction });

/** Each returns its result, then the buffers to hand over with it. */
export const TASKS = {
  /** @param {{ file: FileRef, isPartial?: boolean }} input */
  async load({ file, isPartial }) {
    const packed = await pack(await readTable({ ...(await sourceOf(file)), isPartial }), report);
    const levels = packed.levels?.map(({ changes }) => changes) ?? [];
    const arrays = [packed.geometry, packed.harmonics, ...levels];
    if (packed.motion) arrays.push(packed.motion.rows);
    return { result: packed, transfer: arrays.map(({ buffer }) => buffer) };
  },
  /** @param {{ file: FileRef, ranges: Range[], keptRows: number }} input */
  async ranges({ file, ranges, keptRows }) {
    const pieces = await packRanges(file, ranges, keptRows);
    const transfer = pieces.flatMap(({ geometry, harmonics }) => [
      geometry.buffer,
      harmonics.buffer,
    ]);
    return { result: pieces, transfer };
  },
  /** @param {{ file: FileRef }} input */
  async mesh({ file }) {
    const mesh = await readMesh(await sourceOf(file));
    return {
      result: mesh,
      transfer: mesh.primitives.flatMap(({ vertices, indices }) => [
        vertices.buffer,
        indices.buffer,
      ]),
    };
  },
  /** @param {Parameters<typeof frameSample>[0]} sample */
  async frame(sample) {
    return { result: frameSample(sample), transfer: [] };
  },
  /** Decodes the file again, so that the copy loses nothing to the renderer's 16-bit values.
   * @param {{ file: FileRef, changes: Parameters<typeof writeModel>[1] }} input */
  async save({ file, changes }) {
    const table = await readTable(await sourceOf(file));
    return { result: await writeModel(table, changes, report), transfer: [] };
  },
  /** @param {Parameters<DepthSorter["sort"]>[0]} input */
  async sort(input) {
    const sorted = sorter.sort(input);
    return { result: sorted, transfer: [sorted.order.buffer] };
  },
};

addEventListener("message", async ({ data: { task, input } }) => {
  try {
    const { result, transfer } = await TASKS[/** @type {keyof typeof TASKS} */ (task)](input);
    postMessage({ result }, { transfer });
  } catch (error) {
    postMessage({ error: blame(input.file?.name ?? "The scene", error).parts });
  }
});
