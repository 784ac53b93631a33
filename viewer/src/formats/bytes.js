import { Decompress } from "fzstd";
import { askThePage, IS_WORKER } from "./favours.js";

const SLICE_BYTES = 1 << 18;

/** @param {Blob} blob @param {number} start @param {number} size
 * @returns {Promise<Uint8Array<ArrayBuffer>>} */
export async function bytesOf(blob, start = 0, size = blob.size - start) {
  if (size < 0 || start + size > blob.size) throw new Error("it ends early");
  try {
    return new Uint8Array(await blob.slice(start, start + size).arrayBuffer());
  } catch (error) {
    if (!IS_WORKER) throw error;
    return /** @type {Promise<Uint8Array<ArrayBuffer>>} */ (
      askThePage("bytesOf", blob, start, size)
    );
  }
}

/** @param {Uint8Array} bytes */
export function viewOf(bytes) {
  return new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
}

/** One character a byte. @param {Uint8Array} bytes */
export function latin1(bytes) {
  return new TextDecoder("latin1").decode(bytes);
}

/** Text in UTF-8, or in UTF-16 where a byte order mark says so. @param {Uint8Array} bytes */
export function decodeText(bytes) {
  const mark = bytes[0] * 256 + bytes[1];
  const encoding = mark === 0xfffe ? "utf-16le" : mark === 0xfeff ? "utf-16be" : "utf-8";
  return new TextDecoder(encoding).decode(bytes);
}

/** Decompresses only as far as it is read, so memory follows what was asked for. */
export class Inflater {
  #pending = new Uint8Array(0);

  /** @param {Blob} blob @param {CompressionFormat} format */
  constructor(blob, format) {
    let start = 0;
    const slices = new ReadableStream({
      async pull(controller) {
        const slice = await bytesOf(blob, start, Math.min(SLICE_BYTES, blob.size - start));
        start += slice.length;
        if (slice.length) controller.enqueue(slice);
        else controller.close();
      },
    });
    this.reader = slices.pipeThrough(new DecompressionStream(format)).getReader();
  }

  /** The next `size` bytes, or fewer at the end. @param {number} size */
  async upTo(size) {
    const bytes = new Uint8Array(size);
    let filled = 0;
    while (filled < size) {
      if (!this.#pending.length) {
        const { value } = await this.reader.read().catch(() => {
          throw new Error("it cannot be decompressed");
        });
        if (!value) break;
        this.#pending = value;
      }
      const part = this.#pending.subarray(0, size - filled);
      bytes.set(part, filled);
      filled += part.length;
      this.#pending = this.#pending.subarray(part.length);
    }
    return bytes.subarray(0, filled);
  }

  /** @param {number} size */
  async take(size) {
    const bytes = await this.upTo(size);
    if (bytes.length < size) throw new Error("it ends early");
    return bytes;
  }
}

/** A zstd frame that must hold exactly `size` bytes. @param {Uint8Array} frame @param {number} size */
export function unzstd(frame, size) {
  const bytes = new Uint8Array(size);
  let filled = 0;
  const stream = new Decompress((part) => {
    if (filled + part.length > size) throw new Error("an array is longer than declared");
    bytes.set(part, filled);
    filled += part.length;
  });
  if (size) stream.push(frame, true);
  if (filled < size) throw new Error("it ends early");
  return bytes;
}

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  let value = byte;
  for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
  return value;
});

/** @param {Uint8Array} bytes */
export function crc32(bytes) {
  let crc = -1;
  for (let at = 0; at < bytes.length; at++) crc = CRC_TABLE[(crc ^ bytes[at]) & 255] ^ (crc >>> 8);
  return ~crc >>> 0;
}

/** @typedef {(size: number) => Uint8Array} Take */

/** Calls `read` with a function that hands out `bytes` in turn. It must take them all.
 * @template T @param {Uint8Array} bytes @param {(take: Take) => T} read */
export function consume(bytes, read) {
  let position = 0;
  const result = read((size) => {
    position += size;
    if (!(size >= 0 && position <= bytes.length)) throw new Error("a record ends early");
    return bytes.subarray(position - size, position);
  });
  if (position !== bytes.length) throw new Error("a record holds more than it declares");
  return result;
}
