// GaussianSplats3D's .ksplat, whose layout splatkit/formats/ksplat.py describes.

/** @import { Source, Table } from "./table.js" */
import { fromHalf } from "../core/packed.js";
import { bytesOf, viewOf } from "./bytes.js";
import {
  COLOR,
  colorToSh,
  fromComments,
  LOGIT,
  REST,
  ROTATION,
  restCount,
  rowLength,
  SCALE,
  toLogit,
  unsupported,
} from "./table.js";

const [HEADER_BYTES, SECTION_HEADER_BYTES] = [4096, 1024];
// What a zero in a header stands for.
const [USUAL_STEPS, USUAL_SH_RANGE] = [32767, 1.5];

/** @param {Source} source @returns {Promise<Table>} */
export async function readKsplat({ name, blob }) {
  const view = viewOf(await bytesOf(blob, 0, Math.max(blob.size, HEADER_BYTES)));
  const [major, minor, level] = [view.getUint8(0), view.getUint8(1), view.getUint16(20, true)];
  if (major || !minor || level > 2)
    throw unsupported(name, `.ksplat version ${major}.${minor} at level ${level}`);
  const sections = sectionsOf(view, level);
  const degree = Math.max(0, ...sections.map((section) => section.degree));
  const width = rowLength(degree);
  const low = view.getFloat32(36, true) || -USUAL_SH_RANGE;
  const high = view.getFloat32(40, true) || USUAL_SH_RANGE;
  const size = level ? 2 : 4;
  /** @type {(at: number, k: number) => number} */
  const real = (at, k) =>
    level ? fromHalf(view.getUint16(at + 2 * k, true)) : view.getFloat32(at + 4 * k, true);
  /** @type {typeof real} */
  const harmonic = (at, k) =>
    level === 2 ? low + (view.getUint8(at + k) * (high - low)) / 255 : real(at, k);

  return {
    ...fromComments([]),
    count: sections.reduce((sum, { count }) => sum + count, 0),
    degree,
    fill(rows, start, length) {
      rows.fill(0);
      for (const section of sections) {
        const end = Math.min(start + length, section.first + section.count);
        for (let row = Math.max(start, section.first), bucket = 0; row < end; row++) {
          const [own, to] = [row - section.first, (row - start) * width];
          const [from, rgba] = [section.rowsAt + own * section.rowBytes, 10 * size];
          while (level && section.bucketEnds[bucket] <= own) bucket++;
          for (let axis = 0; axis < 3; axis++) {
            rows[to + axis] = level
              ? (view.getUint16(from + 2 * axis, true) / section.steps - 1) * section.halfSide +
                view.getFloat32(section.centresAt + 12 * bucket + 4 * axis, true)
              : real(from, axis);
            rows[to + SCALE + axis] = Math.log(Math.abs(real(from, 3 + axis)));
            rows[to + COLOR + axis] = colorToSh(view.getUint8(from + rgba + axis) / 255);
          }
          for (let k = 0; k < 4; k++) rows[to + ROTATION + k] = real(from, 6 + k);
          rows[to + LOGIT] = toLogit(view.getUint8(from + rgba + 3) / 255);
          // Each degree has all its red values, then green, then blue.
          for (let band = 1, k = 0; band <= section.degree; band++)
            for (let c = 0; c < 3; c++)
              for (let index = restCount(band - 1); index < restCount(band); index++)
                rows[to + REST + 3 * index + c] = harmonic(from + rgba + 4, k++);
        }
      }
    },
  };
}

/** @param {DataView} view @param {number} level */
function sectionsOf(view, level) {
  const sections = [];
  const total = view.getUint32(4, true);
  let [first, position] = [0, HEADER_BYTES + total * SECTION_HEADER_BYTES];
  for (let index = 0; index < total && position <= view.byteLength; index++) {
    const at = HEADER_BYTES + index * SECTION_HEADER_BYTES;
    const [count, room, bucketSize, buckets, steps, full, partial] = [0, 4, 8, 12, 24, 32, 36].map(
      (k) => view.getUint32(at + k, true),
    );
    const degree = view.getUint16(at + 40, true);
    if (degree > 3 || count > room) throw new Error(`section ${index} is not valid`);
    const rowBytes = (level ? 24 : 44) + 3 * restCount(degree) * [4, 2, 1][level];
    const centresAt = position + 4 * partial;
    const rowsAt = centresAt + view.getUint16(at + 20, true) * buckets;
    if (rowsAt + room * rowBytes > view.byteLength) throw new Error("it ends early");
    const bucketEnds = Array.from(
      { length: level && Math.min(full, count) },
      (_, k) => (k + 1) * bucketSize,
    );
    for (let k = position; k < centresAt; k += 4)
      bucketEnds.push((bucketEnds.at(-1) ?? 0) + view.getUint32(k, true));
    const grid = { steps: steps || USUAL_STEPS, halfSide: view.getFloat32(at + 16, true) / 2 };
    sections.push({ first, count, degree, rowBytes, centresAt, rowsAt, bucketEnds, ...grid });
    [first, position] = [first + count, rowsAt + room * rowBytes];
  }
  if (position > view.byteLength) throw new Error("it ends early");
  return sections;
}
