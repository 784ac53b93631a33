// How a clip's rows move, from the tensors that docs/formats/methods.md describes.

/** @import { Motion } from "../core/clip.js" */
/** @import { Table } from "./table.js" */
import { clamp } from "../core/algebra.js";
import { CENTRE, MASK, MOTION_WORDS, PACE, SPIN, TRAVEL } from "../core/clip.js";

/** @param {Table} table @returns {Motion | undefined} */
export function motionOf({ tensors = {}, count }) {
  if (!tensors["clip.time"]) return undefined;
  /** @type {(name: string, width: number) => Float32Array} */
  const column = (name, width) => {
    const values = tensors[`clip.${name}`]?.values;
    if (values?.length !== count * width) throw new Error(`it has no usable clip.${name}`);
    return values;
  };
  const [times, logDurations] = [column("time", 1), column("log_duration", 1)];
  const [travels, spins] = [column("motion", 9), column("spin", 4)];
  const masks = tensors["clip.mask"] && new Uint32Array(new Uint8Array(column("mask", 4)).buffer);
  const floats = new Float32Array(count * MOTION_WORDS);
  const rows = new Uint32Array(floats.buffer);
  for (let row = 0, at = 0; row < count; row++, at += MOTION_WORDS) {
    floats[at + CENTRE] = times[row];
    floats[at + PACE] = Math.exp(-logDurations[row]);
    rows[at + MASK] = masks ? masks[row] : 0xffffffff;
    for (let k = 0; k < 9; k++) floats[at + TRAVEL + k] = travels[9 * row + k];
    for (let k = 0; k < 4; k++) floats[at + SPIN + k] = spins[4 * row + k];
  }
  return {
    rows,
    intervals: clamp(tensors["clip.intervals"]?.values[0] || 1, 1, 32),
    seconds: tensors["clip.seconds"]?.values[0] || 0,
  };
}
