// PlayCanvas's compressed PLY: four words a Gaussian, between the bounds of its chunk of 256.

/** @import { Element, PlyFile } from "./ply-file.js" */
/** @import { Table } from "./table.js" */
import { restNames, storedRest } from "./ply-file.js";
import {
  CENTRE,
  COLOR,
  colorToSh,
  degreeOf,
  fromComments,
  fromSmallestThree,
  LOGIT,
  PLAYCANVAS_UP,
  REST,
  ROTATION,
  restCount,
  rowLength,
  SCALE,
  toLogit,
} from "./table.js";

const WORDS = ["packed_position", "packed_rotation", "packed_scale", "packed_color"];
const BOUNDED = ["x", "y", "z", "scale_x", "scale_y", "scale_z", "r", "g", "b"];
const BOUNDS = BOUNDED.flatMap((name) => [`min_${name}`, `max_${name}`]);
const HARMONIC_OF_BYTE = Float32Array.from({ length: 256 }, (_, byte) =>
  byte === 0 ? -4 : byte === 255 ? 4 : (byte + 0.5) / 32 - 4,
);

/** @param {string} name @param {PlyFile} ply @param {Element} vertex @returns {Promise<Table>} */
export async function readCompressedPly(name, ply, vertex) {
  const [chunk, sh] = [ply.elements.get("chunk"), ply.elements.get("sh")];
  const complete =
    WORDS.every((word) => vertex.properties.has(word)) &&
    BOUNDS.slice(0, 12).every((bound) => chunk?.properties.has(bound));
  if (!chunk || !complete) throw new Error("it lacks properties of a compressed PLY");
  if (chunk.count * 256 < vertex.count || (sh && sh.count !== vertex.count)) {
    throw new Error("its elements disagree on the number of Gaussians");
  }
  // Older files have no colour bounds, and mean 0 to 1.
  const bounds = Float32Array.from({ length: chunk.count * BOUNDS.length }, (_, k) => k % 2);
  await ply.read(chunk, 0, chunk.count, BOUNDS, bounds);
  const degree = degreeOf(name, storedRest(sh));
  const width = rowLength(degree);
  const shColumns = [...Array(REST).fill(""), ...restNames(storedRest(sh), restCount(degree))];
  /** @type {(at: number, fraction: number) => number} */
  const between = (at, fraction) => bounds[at] + fraction * (bounds[at + 1] - bounds[at]);
  /** @type {(rows: Float32Array, at: number, word: number, first: number) => void} */
  const unpackVector = (rows, at, word, first) => {
    rows[at] = between(first, (word >>> 21) / 2047);
    rows[at + 1] = between(first + 2, ((word >>> 11) & 1023) / 1023);
    rows[at + 2] = between(first + 4, (word & 2047) / 2047);
  };
  /** @type {(bits: number) => number} */
  const signed = (bits) => (bits & 1023) / 511.5 - 1;
  return {
    usualUp: PLAYCANVAS_UP,
    ...fromComments(ply.comments),
    count: vertex.count,
    degree,
    async fill(rows, start, count) {
      const words = new Uint32Array(4 * count);
      await ply.read(vertex, start, count, WORDS, words);
      if (sh) await ply.read(sh, start, count, shColumns, rows);
      for (let row = 0, at = 0; row < count; row++, at += width) {
        const first = ((start + row) >> 8) * BOUNDS.length;
        const turn = words[4 * row + 1];
        const color = words[4 * row + 3];
        unpackVector(rows, at + CENTRE, words[4 * row], first);
        unpackVector(rows, at + SCALE, words[4 * row + 2], first + 6);
        fromSmallestThree(
          rows,
          at + ROTATION,
          turn >>> 30,
          signed(turn >> 20),
          signed(turn >> 10),
          signed(turn),
        );
        rows[at + LOGIT] = toLogit((color & 255) / 255);
        for (let c = 0; c < 3; c++) {
          const fraction = ((color >>> (24 - 8 * c)) & 255) / 255;
          rows[at + COLOR + c] = colorToSh(between(first + 12 + 2 * c, fraction));
        }
        for (let k = at + REST; k < at + width; k++) rows[k] = HARMONIC_OF_BYTE[rows[k]];
      }
    },
  };
}
