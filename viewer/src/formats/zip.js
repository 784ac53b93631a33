import { unzipSync } from "fflate";
import { bytesOf, crc32, latin1 } from "./bytes.js";

const DIRECTORY_BYTES = 1 << 18;
/** Deflate packs no more than this many bytes into one. */
const HIGHEST_RATIO = 1100;

/** A ZIP archive's members by name, each read and checked on request.
 * @param {Blob} blob @returns {Promise<Map<string, () => Blob>>} */
export async function openZip(blob) {
  const archive = await bytesOf(blob);
  const directory = latin1(archive.subarray(-DIRECTORY_BYTES));
  const members = new Map();
  unzipSync(archive, {
    filter({ name, originalSize }) {
      members.set(name, () => {
        if (originalSize > HIGHEST_RATIO * blob.size)
          throw new Error(`${name} is shorter than declared`);
        const bytes = unzipSync(archive, { filter: (member) => member.name === name })[name];
        // fflate neither checks a member's checksum nor tells it, but the directory must hold it.
        if (!directory.includes(latin1(new Uint8Array(Uint32Array.of(crc32(bytes)).buffer))))
          throw new Error(`the checksum of ${name} does not match`);
        return new Blob([/** @type {Uint8Array<ArrayBuffer>} */ (bytes)]);
      });
      return false;
    },
  });
  return members;
}
