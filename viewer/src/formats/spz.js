// Niantic's SPZ. Versions 2 and 3 are one gzip stream; version 4 has a zstd frame per array.

/** @import { Source, Table } from "./table.js" */
import { bytesOf, decodeText, Inflater, latin1, unzstd, viewOf } from "./bytes.js";
import {
  COLOR,
  fromComments,
  fromSmallestThree,
  LOGIT,
  REST,
  ROTATION,
  requirePlausible,
  restCount,
  rowLength,
  SCALE,
  toLogit,
  unsupported,
} from "./table.js";

const AXES_EXTENSION = 0xadbe0003;
const COMMENTS_EXTENSION = 0x534b0001;
const [EXTENSIONS_LIMIT, COMMENTS_LIMIT] = [1 << 24, 1 << 22];
const OWN_GZIP_HEADER = "31,139,8,0,0,0,0,0,0,255";
/** For each higher harmonic, the axes in which it is odd. */
const ODD_AXES = "y z x xy yz - xz - y xyz y z x z x".split(" ");

/** @param {Source} source @returns {Promise<Table>} */
export async function readSpz(source) {
  const { blob, name } = source;
  const gzip = (await bytesOf(blob, 0, 1))[0] === 0x1f ? new Inflater(blob, "gzip") : null;
  const header = await (gzip ? gzip.take(16) : bytesOf(blob, 0, 32));
  if (latin1(header.subarray(0, 4)) !== "NGSP") throw unsupported(name, "a gzip archive");
  const [version, count] = [4, 8].map((at) => viewOf(header).getUint32(at, true));
  const [storedDegree, fractionalBits, flags] = header.subarray(12);
  if (!(gzip ? [2, 3] : [4]).includes(version)) throw unsupported(name, `SPZ version ${version}`);
  if (storedDegree > 4) throw new Error(`it declares SH degree ${storedDegree}`);
  requirePlausible(source, count, storedDegree);
  const stored = 3 * restCount(storedDegree);
  const sizes = [9, 1, 3, 3, version === 2 ? 3 : 4, stored].map((bytes) => bytes * count);
  const { arrays, records } = await (gzip
    ? readStream(gzip, sizes)
    : readFrames(blob, header, sizes));
  if (records.length && !(flags & 2)) throw new Error("it holds more than it declares");
  const extensions = parseRecords(records);
  const [positions, alphas, colors, scales, rotations, harmonics] = arrays;
  const degree = Math.min(storedDegree, 3);
  const width = rowLength(degree);
  const code = extensions.get(AXES_EXTENSION)?.[0] ?? 0;
  const signs = axisSigns(code, width);
  const start = await bytesOf(blob, 0, Math.min(blob.size, COMMENTS_LIMIT));
  const comments = extensions.get(COMMENTS_EXTENSION) ?? gzipComment(start);
  const isOwn = comments.length > 0 || start.subarray(0, 10).join() === OWN_GZIP_HEADER;
  const step = 2 ** -fractionalBits;
  return {
    ...fromComments(decodeText(comments).split("\n")),
    // Scaniverse has y up, and converters keep a PLY's axes: see splatkit/formats/spz.py.
    ...((signs || version === 2 || !isOwn) && {
      usualUp: [0, !signs && (version === 2 || flags & 1) ? 1 : -1, 0],
    }),
    ...(signs && code > 8 && { turn: [1, 1, 0, 0], usualUp: [0, 0, -1] }),
    antialiased: Boolean(flags & 1),
    count,
    degree,
    fill(rows, start, length) {
      for (let row = start, at = 0; row < start + length; row++, at += width) {
        for (let axis = 0; axis < 3; axis++) {
          const k = 9 * row + 3 * axis;
          const fixed = positions[k] | (positions[k + 1] << 8) | ((positions[k + 2] << 24) >> 8);
          rows[at + axis] = fixed * step;
          rows[at + SCALE + axis] = scales[3 * row + axis] / 16 - 10;
          rows[at + COLOR + axis] = (colors[3 * row + axis] / 255 - 0.5) / 0.15;
        }
        rows[at + LOGIT] = toLogit(alphas[row] / 255);
        (version === 2 ? firstThree : smallestThree)(rows, at + ROTATION, rotations, row);
        for (let k = 0; k < width - REST; k++)
          rows[at + REST + k] = harmonics[row * stored + k] / 128 - 1;
        if (signs) for (let k = 0; k < width; k++) rows[at + k] *= signs[k];
      }
    },
  };
}

/** @param {Uint8Array} start Of the file. */
function gzipComment(start) {
  const hasOne = start.subarray(0, 4).join() === "31,139,8,16";
  return start.subarray(10, hasOne ? start.indexOf(0, 10) : 0);
}

/** @param {Inflater} gzip @param {number[]} sizes */
async function readStream(gzip, sizes) {
  const arrays = [];
  for (const size of sizes) arrays.push(await gzip.take(size));
  return { arrays, records: await gzip.upTo(EXTENSIONS_LIMIT) };
}

/** @param {Blob} blob @param {Uint8Array} header @param {number[]} sizes */
async function readFrames(blob, header, sizes) {
  const tableStart = viewOf(header).getUint32(16, true);
  const table = viewOf(await bytesOf(blob, tableStart, 16 * sizes.filter(Boolean).length));
  const arrays = [];
  let position = tableStart + table.byteLength;
  for (const [index, size] of sizes.entries()) {
    const field = (/** @type {number} */ at) => Number(table.getBigUint64(16 * index + at, true));
    if (size && field(8) !== size) throw new Error("its arrays do not match its count");
    const packed = size && field(0);
    arrays.push(unzstd(await bytesOf(blob, position, packed), size));
    position += packed;
  }
  return { arrays, records: await bytesOf(blob, 32, tableStart - 32) };
}

/** @param {Uint8Array} records */
function parseRecords(records) {
  /** @type {Map<number, Uint8Array>} */
  const extensions = new Map();
  for (let at = 0; at < records.length; ) {
    const [kind, size] = [at, at + 4].map((field) => viewOf(records).getUint32(field, true));
    at += 8 + size;
    if (at > records.length) throw new Error("an extension is cut short");
    extensions.set(kind, records.subarray(at - size, at));
  }
  return extensions;
}

/** @param {Float32Array} rows @param {number} at @param {Uint8Array} bytes @param {number} row */
function firstThree(rows, at, bytes, row) {
  for (let k = 0; k < 3; k++) rows[at + 1 + k] = bytes[3 * row + k] / 127.5 - 1;
  rows[at] = Math.sqrt(Math.max(0, 1 - rows[at + 1] ** 2 - rows[at + 2] ** 2 - rows[at + 3] ** 2));
}

/** @type {(bits: number) => number} */
const signAndMagnitude = (bits) => (bits & 511) / (bits & 512 ? -511 : 511);

/** @type {typeof firstThree} */
function smallestThree(rows, at, bytes, row) {
  const k = 4 * row;
  const word = bytes[k] | (bytes[k + 1] << 8) | (bytes[k + 2] << 16) | (bytes[k + 3] << 24);
  fromSmallestThree(
    rows,
    at,
    word >>> 30,
    signAndMagnitude(word >> 20),
    signAndMagnitude(word >> 10),
    signAndMagnitude(word),
  );
  const w = rows[at + 3];
  for (let part = 3; part > 0; part--) rows[at + part] = rows[at + part - 1];
  rows[at] = w;
}

/** The sign for each number of a row that turns the named axes to right-down-forward.
 * Codes 9 to 16 become right-back-down, which is that after a quarter turn about x.
 * @param {number} code @param {number} width */
function axisSigns(code, width) {
  if (code < 1 || code > 16) return null;
  const [right, up, forward] = [1, 2, 4].map((bit) => ((code - 1) & bit ? 1 : -1));
  const [x, y, z] = code > 8 ? [right, forward, -up] : [right, -up, forward];
  const rest = ODD_AXES.map((odd) =>
    [x, y, z].reduce((sign, s, k) => (odd.includes("xyz"[k]) ? sign * s : sign), 1),
  );
  const signs = [x, y, z, 1, 1, 1, 1, y * z, x * z, x * y, 1, 1, 1, 1];
  return [...signs, ...rest.flatMap((sign) => [sign, sign, sign])].slice(0, width);
}
