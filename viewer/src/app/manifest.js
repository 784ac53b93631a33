// The scene that the page was opened for. splatkit/exporting/page.py is the other end.

/** @import { Vector } from "../core/algebra.js" */
/** @import { FileRef } from "../loading/files.js" */
/** @import { Viewpoint } from "./rig.js" */
import { InputError } from "../core/errors.js";

/**
 * @typedef {object} TrainingCamera
 * @property {string} name
 * @property {Vector} position
 * @property {Vector} right
 * @property {Vector} forward
 * @property {number} halfWidth Of the photo, at a distance of 1.
 * @property {number} halfHeight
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
};

/** @returns {Promise<Manifest>} */
export async function readManifest() {
  const embedded = document.getElementById("manifest")?.textContent;
  const served = () =>
    fetch("scene.json").then((response) => (response.ok ? response.json() : EMPTY));
  const manifest = embedded ? JSON.parse(embedded) : await served();
  if (manifest.version !== EMPTY.version) {
    throw new InputError("scene.json", `has version ${manifest.version}`, "Reload the page");
  }
  return { ...EMPTY, ...manifest };
}

/** An exported page holds its model as pieces of base64, under the URL "#model".
 * @param {Manifest["files"][number]} file @returns {FileRef} */
export function referTo({ name, url }) {
  if (url !== "#model") return { name, url: new URL(url, location.href).href };
  const parts = [...document.querySelectorAll("script.model")].map((piece) => {
    piece.remove();
    const text = atob(piece.textContent);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    return new Blob([bytes]);
  });
  return { name, blob: new Blob(parts) };
}
