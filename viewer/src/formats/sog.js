// PlayCanvas's SOG, versions 1 to 3: a meta.json and lossless images, loose or in a ZIP archive.

/** @import { Source, Table } from "./table.js" */
import { InputError } from "../core/errors.js";
import { bytesOf, decodeText } from "./bytes.js";
import { decodePixels } from "./pixels.js";
import {
  COLOR,
  degreeOf,
  fromComments,
  fromSmallestThree,
  LOGIT,
  PLAYCANVAS_UP,
  REST,
  ROTATION,
  requirePlausible,
  rowLength,
  SCALE,
  toLogit,
  unsupported,
} from "./table.js";
import { openZip } from "./zip.js";

/** @typedef {{ files: string[], codebook?: number[], mins: number | number[], maxs: number | number[] }} Section */

const PALETTE_COLUMNS = 64;

/** @param {Source} source @returns {Promise<Table>} */
export async function readZippedSog({ name, blob }) {
  const members = await openZip(blob);
  const names = [...members.keys()];
  if (names.some((path) => path.endsWith("lod-meta.json")))
    throw new InputError(name, "holds a streamed SOG", "Unpack it, and open its folder");
  const description = names.find((path) => /(^|\/)meta\.json$/.test(path));
  if (!description) throw unsupported(name, "a ZIP archive without a meta.json");
  const sibling = async (/** @type {string} */ file) => {
    const read = members.get(description.replace(/meta\.json$/, "") + file);
    if (!read) throw new Error(`it lacks ${file}`);
    return read();
  };
  return readSog({ name, blob: await sibling("meta.json"), sibling });
}

/** @param {Source} source The meta.json. @returns {Promise<Table>} */
export async function readSog(source) {
  const { name } = source;
  const meta = JSON.parse(decodeText(await bytesOf(source.blob)));
  if (meta.tree) throw new InputError(name, "is a streamed SOG's index", "Name it lod-meta.json");
  if (!meta.means) throw unsupported(name, "JSON other than a SOG's");
  const version = meta.version ?? 1;
  if (![1, 2, 3].includes(version)) throw unsupported(name, `SOG version ${version}`);
  const count = version === 1 ? meta.means.shape[0] : meta.count;
  /** @type {string[]} */
  const files = ["means", "scales", "quats", "sh0", "shN"].flatMap((key) => meta[key]?.files ?? []);
  const blobs = await Promise.all(files.map(source.sibling));
  requirePlausible(source, count, 0, new Blob(blobs).size);
  const images = await Promise.all(blobs.map((blob, index) => decodePixels(files[index], blob)));
  const [fine, coarse, scales, quats, colors, palette, labels] = images.map(({ bytes }) => bytes);
  if (!colors || images.some(({ bytes }) => bytes !== palette && bytes.length < 4 * count)) {
    throw new Error("its images hold fewer Gaussians than it declares");
  }
  const stored = labels ? images[5].width / PALETTE_COLUMNS : 0;
  const degree = degreeOf(name, stored);
  const width = rowLength(degree);
  const [scaleOf, colorOf] = [meta.scales, meta.sh0].map((section) =>
    [0, 1, 2].map((axis) => byteValues(section, axis)),
  );
  const harmonicOf = labels ? byteValues(meta.shN, 0) : [];
  const logitOf =
    version === 1
      ? byteValues(meta.sh0, 3)
      : Float32Array.from({ length: 256 }, (_, byte) =>
          toLogit(version === 2 ? byte / 255 : (byte / 204) ** 2),
        );
  const { mins, maxs } = meta.means;
  // splatkit's own have a capture's axes, or say which way is up.
  const usualUp = meta.asset?.generator === "splatkit" ? undefined : PLAYCANVAS_UP;
  const attributes = { usualUp, ...fromComments(meta.comments ?? []) };
  return {
    ...attributes,
    antialiased: attributes.antialiased || meta.model === "antialiased" || meta.antialias === true,
    count,
    degree,
    fill(rows, start, length) {
      for (let pixel = 4 * start, at = 0; at < length * width; pixel += 4, at += width) {
        for (let axis = 0; axis < 3; axis++) {
          const fraction = (fine[pixel + axis] + 256 * coarse[pixel + axis]) / 65535;
          const logarithm = mins[axis] + fraction * (maxs[axis] - mins[axis]);
          rows[at + axis] = Math.sign(logarithm) * Math.expm1(Math.abs(logarithm));
          rows[at + SCALE + axis] = scaleOf[axis][scales[pixel + axis]];
          rows[at + COLOR + axis] = colorOf[axis][colors[pixel + axis]];
        }
        rows[at + LOGIT] = logitOf[colors[pixel + 3]];
        (version === 3 ? fromHalfAngles : fromLargestAndOthers)(rows, at + ROTATION, quats, pixel);
        if (!labels) continue;
        const label =
          labels[pixel] | (labels[pixel + 1] << 8) | (version === 3 ? labels[pixel + 2] << 16 : 0);
        let entry = 4 * label * stored;
        if (entry >= palette.length) throw new Error("a label lies outside its palette");
        for (let k = at + REST; k < at + width; k += 3, entry += 4) {
          for (let c = 0; c < 3; c++) rows[k + c] = harmonicOf[palette[entry + c]];
        }
      }
    },
  };
}

/** What each byte means: a codebook's entry, or a step between two bounds.
 * @param {Section} section @param {number} channel */
function byteValues({ codebook, mins, maxs }, channel) {
  if (codebook) return Float32Array.from(codebook, (value) => value ?? Number.NaN);
  const [low, high] = [mins, maxs].map((bounds) => [bounds].flat(3)[channel]);
  return Float32Array.from({ length: 256 }, (_, byte) => low + (byte / 255) * (high - low));
}

/** @param {Float32Array} rows @param {number} at @param {Uint8Array} bytes @param {number} pixel */
function fromLargestAndOthers(rows, at, bytes, pixel) {
  if (bytes[pixel + 3] < 252) throw new Error("its image of rotations is not valid");
  fromSmallestThree(
    rows,
    at,
    bytes[pixel + 3] - 252,
    bytes[pixel] / 127.5 - 1,
    bytes[pixel + 1] / 127.5 - 1,
    bytes[pixel + 2] / 127.5 - 1,
  );
}

/** @type {typeof fromLargestAndOthers} */
function fromHalfAngles(rows, at, bytes, pixel) {
  const size = Math.hypot(bytes[pixel] - 128, bytes[pixel + 1] - 128, bytes[pixel + 2] - 128);
  const angle = (size / 127) * (Math.PI / 2);
  rows[at] = Math.cos(angle);
  for (let k = 0; k < 3; k++)
    rows[at + 1 + k] = ((bytes[pixel + k] - 128) * Math.sin(angle)) / (size || 1);
}
