// A plain .skz writer: one class, one stream and fine steps. `splatkit export` makes smaller files.

/** @import { Header } from "./skz-chunk.js" */
/** @import { Table } from "./table.js" */
import { clamp } from "../core/algebra.js";
import { quantile } from "../core/samples.js";
import { crc32 } from "./bytes.js";
import { isDrawable } from "./pack.js";
import { COLOR, LOGIT, ROTATION, rowLength, SCALE, sigmoid } from "./table.js";

const CHUNK_ROWS = 1 << 16;
const ESCAPE = 255;
/** A position is kept to this share of its Gaussian's middle axis. */
const POSITION_STEP = 1 / 32;

/**
 * The kept rows in their order, with whatever a .skz held for its method.
 * @param {Table} table @param {Uint8Array} keep Non-zero for each row to write.
 * @param {string[]} comments @param {(fraction: number) => void} report
 */
export async function writeSkz(table, keep, comments, report) {
  const { degree, count, skz } = table;
  const width = rowLength(degree);
  const steps = [1, 1, 1, ...thrice(1 / 32), ...thrice(1 / 200), 1 / 254, ...thrice(1 / 40)];
  while (steps.length < width - 1) steps.push(1 / 64);
  const centres = steps.map((_, j) => (j >= 3 && j < 6 ? -4 : j === 9 ? 0.5 : 0));
  const kind = { degree, centres, steps, streams: steps.map(() => 0) };
  const leading = skz?.header.leading?.map((entry) => ({
    ...entry,
    shape: entry.shape.with(0, 0),
  }));
  const extras = skz?.header.extras ?? [];

  const chunks = [];
  const records = [];
  for (let start = 0, index = 0; start < count; index++) {
    const length = skz?.header.chunks[index] ?? Math.min(CHUNK_ROWS, count - start);
    const rows = new Float32Array(length * width);
    await table.fill(rows, start, length);
    const kept = rowsToWrite(rows, width, keep.subarray(start, start + length));
    const tensors = (skz?.planes[index] ?? []).map(({ bytes, rows: own }, entry) => {
      const mine = kept.filter((row) => row < own);
      if (leading && entry >= extras.length) leading[entry - extras.length].shape[0] += mine.length;
      return pickFromPlanes(bytes, own, mine);
    });
    if (kept.length) {
      chunks.push(kept.length);
      records.push(await record([...encodeChunk(rows, width, kept, kind), ...tensors]));
    }
    start += length;
    report(start / count);
  }

  const { antialiased, offset, background } = table;
  const header = {
    ...{ method: "splats", ordered: true, extras, shared: [], ...skz?.header, leading },
    ...{ chunks, sh_degree: degree, antialiased, offset, background, comments },
    ...{ streams: [8], classes: [kind], anchor_steps: Array(13).fill(0) },
  };
  const shared = skz?.shared ? [await record([skz.shared])] : [];
  return new Blob([
    "SKZ\x1a",
    Uint32Array.of(leading ? 2 : 1),
    await record([JSON.stringify(header)]),
    ...(leading ? [...shared, ...records] : [...records, ...shared]),
  ]);
}

/** @type {(value: number) => number[]} */
const thrice = (value) => [value, value, value];

/** One absurdly far row would leave the grid too coarse for all the others.
 * @param {Float32Array} rows @param {number} width @param {Uint8Array} keep */
function rowsToWrite(rows, width, keep) {
  const sound = [...keep.keys()].filter((row) => keep[row] && isDrawable(rows, row * width, width));
  const reaches = sound.map((row) => Math.hypot(...rows.subarray(row * width, row * width + 3)));
  const farthest = 1e5 * quantile(reaches, 0.9) || Infinity;
  return sound.filter((_, k) => reaches[k] <= farthest);
}

/** @param {Uint8Array} planes Each of `length` bytes. @param {number} length @param {number[]} rows */
function pickFromPlanes(planes, length, rows) {
  const picked = new Uint8Array(length && (planes.length / length) * rows.length);
  for (let start = 0, at = 0; at < picked.length; start += length)
    for (const row of rows) picked[at++] = planes[start + row];
  return picked;
}

/** @param {Float32Array} rows @param {number} width @param {number[]} kept @param {Header["classes"][number]} kind */
function encodeChunk(rows, width, kept, { centres, steps }) {
  const { grid, codes, bits } = encodePositions(rows, width, kept);
  const residuals = new Int32Array(kept.length * steps.length);
  const components = new Float64Array(steps.length);
  for (const [k, row] of kept.entries()) {
    components.set(codes[k]);
    describeRow(rows.subarray(row * width, (row + 1) * width), components);
    for (let j = 0; j < steps.length; j++)
      residuals[j * kept.length + k] = Math.round((components[j] - centres[j]) / steps[j]);
  }
  const zigzags = new Uint32Array(residuals.map((value) => (value << 1) ^ (value >> 31)).buffer);
  const symbols = new Uint8Array(new Uint8ClampedArray(zigzags).buffer);
  const escapes = zigzags.filter((code) => code >= ESCAPE).map((code) => code - ESCAPE);
  const planes = [0, 8, 16, 24].map(
    (shift) => new Uint8Array(escapes.map((code) => code >>> shift)),
  );
  return [grid, new Uint8Array(kept.length), symbols, ...planes, bits];
}

/** Writes the components from the scales on. @param {Float32Array} row @param {Float64Array} components */
function describeRow(row, components) {
  const [w, x, y, z] = row.subarray(ROTATION, ROTATION + 4);
  const divisor = w + (w < 0 ? -1 : 1) * Math.hypot(w, x, y, z) || 1;
  for (let axis = 0; axis < 3; axis++) {
    components[3 + axis] = clamp(row[SCALE + axis], -40, 40);
    components[6 + axis] = row[ROTATION + 1 + axis] / divisor;
  }
  components[9] = sigmoid(row[LOGIT]);
  for (let k = COLOR; k < row.length; k += 3) {
    components[k - 1] = (row[k] + row[k + 1] + row[k + 2]) / Math.sqrt(3);
    components[k] = (row[k] - row[k + 2]) / Math.sqrt(2);
    components[k + 1] = (row[k] - 2 * row[k + 1] + row[k + 2]) / Math.sqrt(6);
  }
}

/** Each row's shift, top and octant, and the bits by which it differs from the row before.
 * @param {Float32Array} rows @param {number} width @param {number[]} kept */
function encodePositions(rows, width, kept) {
  const axes = [0, 1, 2];
  const alongs = axes.map((axis) =>
    Float64Array.from(kept, (row) => rows[row * width + axis]).sort(),
  );
  const origin = alongs.map((along) => along[0]);
  const unit =
    Math.max(...alongs.map((along) => along[along.length - 1] - along[0]), 1e-20) / 2 ** 30;
  const bits = new Uint8Array(12 * kept.length);
  const state = [0, 0, 0];
  let bit = 0;
  const codes = kept.map((row) => {
    const at = row * width;
    const [, middle] = rows.slice(at + SCALE, at + SCALE + 3).sort();
    const shift = clamp(Math.floor(Math.log2((POSITION_STEP * Math.exp(middle)) / unit)), 0, 30);
    const flips = axes.map(
      (axis) =>
        ((Math.floor((rows[at + axis] - origin[axis]) / unit) ^ state[axis]) >> shift) << shift,
    );
    const top = Math.max(shift, 31 - Math.clz32(flips[0] | flips[1] | flips[2]));
    let octant = 0;
    for (const axis of axes) {
      state[axis] ^= flips[axis];
      octant |= (flips[axis] >> top) << axis;
      for (let level = shift; level < top; level++, bit++)
        bits[bit >> 3] |= ((flips[axis] >> level) & 1) << (bit & 7);
    }
    return [shift, top, octant];
  });
  return {
    grid: Float64Array.of(...origin, unit),
    codes,
    bits: bits.subarray(0, Math.ceil(bit / 8)),
  };
}

/** @param {BlobPart[]} parts */
async function record(parts) {
  const content = new Blob(parts);
  const deflated = content.stream().pipeThrough(new CompressionStream("deflate"));
  const stored = new Uint8Array(await new Response(deflated).arrayBuffer());
  return new Blob([Uint32Array.of(stored.length, content.size, crc32(stored)), stored]);
}
