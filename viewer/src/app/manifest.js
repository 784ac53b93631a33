// The scene that the page was opened for. splatkit/exporting/page.py is the other end.

/** @import { Vector } from "../core/algebra.js" */
/** @import { FileRef, Progress } from "../loading/files.js" */
/** @import { Viewpoint } from "./rig.js" */
/** @import { MapReference } from "./survey/frame.js" */
import { InputError } from "../core/errors.js";

/**
 * @typedef {object} TrainingCamera
 * @property {string} name
 * @property {Vector} position
 * @property {Vector} right
 * @property {Vector} forward
 * @property {number} halfWidth Of the photo, at a distance of 1.
 * @property {number} halfHeight
 * @property {number[]} centre The principal point, in widths and heights of the photo.
 * @property {number | null} time When it looks at a clip.
 * @property {boolean} isHeldOut
 * @property {string | null} photo Its URL.
 */

/**
 * @typedef {object} Manifest
 * @property {number} version
 * @property {string} title
 * @property {{ name: string, url: string }[]} files
 * @property {Viewpoint | null} framing
 * @property {TrainingCamera[]} cameras
 * @property {Vector | null} background
 * @property {string | null} server
 * @property {MapReference | null} map The first file's geo-reference, as a saved page may have it.
 * @property {Record<string, string>} surveys Where the server keeps each file's, by its name.
 */

/** @type {Manifest} */
const EMPTY = {
  version: 1,
  title: "",
  files: [],
  framing: null,
  cameras: [],
  background: null,
  server: null,
  map: null,
  surveys: {},
};

/** Browsers limit the length of one string. */
const PIECE_BYTES = 3 << 22;

/** What a one-file page holds beside the viewer. A file's pieces have its URL, less the "#", as their class. */
const held = [...document.querySelectorAll("#manifest, script[type='text/plain']")];
for (const block of held) block.remove();
/** The viewer alone, as it was before it ran. */
const BARE_PAGE = `<!DOCTYPE html>\n${document.documentElement.outerHTML}`;

/** @returns {Promise<Manifest>} */
export async function readManifest() {
  const embedded = held.find(({ id }) => id === "manifest")?.textContent;
  const served = () =>
    fetch("scene.json").then((response) => (response.ok ? response.json() : EMPTY));
  const manifest = embedded ? JSON.parse(embedded) : await served();
  if (manifest.version !== EMPTY.version) {
    throw new InputError("scene.json", `has version ${manifest.version}`, "Reload the page");
  }
  return { ...EMPTY, ...manifest };
}

/** Whether it is the file that the manifest's map is of. @param {FileRef} file @param {Manifest} manifest */
export const isFirstOf = ({ name, others }, { files }) => !others && name === files[0]?.name;

/** @param {Manifest["files"][number]} file @returns {FileRef} */
export function referTo({ name, url }) {
  if (!url.startsWith("#")) return { name, url: new URL(url, location.href).href };
  const parts = held
    .filter(({ className }) => className === url.slice(1))
    .map((piece) => {
      const text = atob(piece.textContent);
      piece.textContent = "";
      const bytes = new Uint8Array(text.length);
      for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
      return new Blob([bytes]);
    });
  return { name, blob: new Blob(parts) };
}

/** A one-file page, as `write_page` makes it.
 * @param {Partial<Manifest>} settings @param {{ name: string, blob: Blob }[]} files @param {Progress} progress */
export async function pageWith(settings, files, progress) {
  const named = files.map(({ name }, index) => ({ name, url: `#model-${index}` }));
  // Without a literal "<", no title or name can end the element.
  const json = JSON.stringify({ ...EMPTY, ...settings, files: named }).replaceAll("<", "\\u003c");
  /** @type {(attributes: string, text: string) => Blob} */
  const block = (attributes, text) => new Blob([`<script ${attributes}>`, text, "</script>\n"]);
  const blocks = [block('type="application/json" id="manifest"', json)];
  for (const [index, { blob }] of files.entries()) {
    for (let at = 0; at < blob.size; at += PIECE_BYTES) {
      progress("Packing", at / blob.size);
      blocks.push(
        block(
          `type="text/plain" class="model-${index}"`,
          await base64Of(blob.slice(at, at + PIECE_BYTES)),
        ),
      );
    }
  }
  const end = BARE_PAGE.lastIndexOf("</body>");
  return new Blob([BARE_PAGE.slice(0, end), ...blocks, BARE_PAGE.slice(end)], {
    type: "text/html",
  });
}

/** @param {Blob} blob @returns {Promise<string>} */
function base64Of(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(String(reader.result).split(",")[1]),
      onerror: () => reject(reader.error),
    });
    reader.readAsDataURL(blob);
  });
}
