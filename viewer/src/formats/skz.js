// splatkit's own .skz, as docs/formats/skz.md specifies it.

/** @import { Header } from "./skz-chunk.js" */
/** @import { Source, Table } from "./table.js" */
import { clamp } from "../core/algebra.js";
import { bytesOf, consume, crc32, decodeText, Inflater, viewOf } from "./bytes.js";
import { decodeChunk } from "./skz-chunk.js";
import { elementsOf, readNumbers } from "./skz-tensors.js";
import { fromComments, requirePlausible, rowLength, unsupported } from "./table.js";

const DEFLATE_LIMIT = 1040;
/** The tensors that the viewer draws with. */
const KNOWN = /^(elastic|clip)\./;

/** Of a partial source, it has the rows that have arrived if the model is elastic, and else none.
 * @param {Source} source @returns {Promise<Table>} */
export async function readSkz(source) {
  const { name, blob, isPartial = false } = source;
  const version = viewOf(await bytesOf(blob, 4, 4)).getUint32(0, true);
  if (version !== 1 && version !== 2) throw unsupported(name, `.skz version ${version}`);
  const [first, ...records] = await findRecords(blob, isPartial);
  /** @type {Header} */
  const header = JSON.parse(decodeText(await first()));
  const { sh_degree: degree, antialiased, offset, background, extras, shared } = header;
  const leading = version > 1 ? (header.leading ?? []) : [];
  const sharedRecord = shared.length ? (version > 1 ? records.shift() : records.pop()) : null;
  const chunks = header.chunks.slice(0, !isPartial ? Infinity : leading.length && records.length);
  if (!isPartial && (records.length !== chunks.length || sharedRecord === undefined)) {
    throw new Error("it does not hold the records that it declares");
  }
  const isSound =
    [0, 1, 2, 3].includes(degree) &&
    chunks.every((rows) => Number.isInteger(rows) && rows > 0 && rows <= 65536) &&
    header.streams.every((bits) => [1, 2, 4, 8].includes(bits)) &&
    header.classes.every(
      (kind) =>
        kind.degree <= degree &&
        [kind.centres, kind.steps, kind.streams].every(
          ({ length }) => length === rowLength(kind.degree) - 1,
        ) &&
        kind.streams.every((stream) => stream in header.streams),
    );
  if (!isSound) throw new Error("its header contradicts itself");
  const count = chunks.reduce((sum, rows) => sum + rows, 0);
  requirePlausible(source, count, 0);

  /** @type {NonNullable<Table["tensors"]>} */
  const tensors = {};
  /** @type {(name: string, shape: number[]) => void} */
  const reserve = (name, shape) => {
    requirePlausible(source, Math.ceil(elementsOf(shape) / rowLength(0)), 0);
    if (KNOWN.test(name)) tensors[name] = { shape, values: new Float32Array(elementsOf(shape)) };
  };
  for (const { name, shape } of [...shared, ...leading]) reserve(name, shape);
  for (const { name, shape } of extras) reserve(name, [count, ...shape]);
  /** @type {NonNullable<Table["skz"]>} */
  const skz = { header, shared: await sharedRecord?.(), planes: [] };
  if (skz.shared) {
    consume(skz.shared, (take) => {
      for (const entry of shared)
        readNumbers(entry, elementsOf(entry.shape), 1, take, tensors[entry.name]?.values);
    });
  }

  /** @type {(start: number, rows: number, bytes: Uint8Array) => Float32Array<ArrayBuffer>} */
  const decode = (start, rows, bytes) =>
    consume(bytes, (take) => {
      const decoded = decodeChunk(header, rows, take);
      skz.planes[next - 1] = [...extras, ...leading].map((entry) => {
        const [length, ...shape] = extras.includes(entry) ? [count, ...entry.shape] : entry.shape;
        const [own, each] = [clamp(length - start, 0, rows), elementsOf(shape)];
        const values = tensors[entry.name]?.values.subarray(start * each);
        return { bytes: readNumbers(entry, own, each, take, values).slice(), rows: own };
      });
      return decoded;
    });

  const width = rowLength(degree);
  let [next, pending] = [0, new Float32Array(0)];
  return {
    ...fromComments(header.comments ?? []),
    count,
    degree,
    antialiased,
    offset,
    background,
    tensors,
    skz,
    fullCount: header.chunks.reduce((sum, rows) => sum + rows, 0),
    async fill(rows, start, length) {
      if (!start) [next, pending] = [0, new Float32Array(0)];
      for (let filled = 0; filled < length * width; ) {
        if (!pending.length)
          pending = decode(start + filled / width, chunks[next], await records[next++]());
        const part = pending.subarray(0, length * width - filled);
        rows.set(part, filled);
        filled += part.length;
        pending = pending.subarray(part.length);
      }
    },
  };
}

/** For each record, a function that checks and inflates it. @param {Blob} blob @param {boolean} isPartial */
async function findRecords(blob, isPartial) {
  const records = [];
  for (let at = 8; at < blob.size || !records.length; ) {
    if (isPartial && at + 12 > blob.size) break;
    const [stored, inflated, checksum] = new Uint32Array((await bytesOf(blob, at, 12)).buffer);
    const data = blob.slice(at + 12, at + 12 + stored);
    if (isPartial && data.size < stored) break;
    if (data.size < stored) throw new Error("it ends early");
    if (inflated > DEFLATE_LIMIT * stored) throw new Error("a record is shorter than declared");
    records.push(async () => {
      if (crc32(await bytesOf(data)) !== checksum) throw new Error("a checksum does not match");
      const inflater = new Inflater(data, "deflate");
      const bytes = await inflater.take(inflated);
      if ((await inflater.upTo(1)).length) throw new Error("a record is longer than declared");
      return bytes;
    });
    at += 12 + stored;
  }
  return records;
}
