// Files that were dropped or that are fetched, behind one description that can go to a worker.

/** @import { Source } from "../formats/table.js" */
import { InputError } from "../core/errors.js";

/**
 * @typedef {object} FileRef
 * @property {string} name
 * @property {Blob} [blob]
 * @property {string} [url] Absolute. Files that this one names are fetched from beside it.
 * @property {File[]} [others] The files that were dropped with it, named by their paths from it.
 * @property {File} [survey] Its survey.json, if that was dropped with it.
 */

/** @typedef {(stage: string, fraction: number) => void} Progress */
/** @typedef {(part: Uint8Array<ArrayBuffer>) => void} Arrival */

/** A download that gets nothing for this long has failed. */
const STALL_MILLISECONDS = 60_000;

/** @param {string | URL | Blob} file @returns {FileRef} */
export function refer(file) {
  if (file instanceof Blob) return { name: file instanceof File ? file.name : "model", blob: file };
  const url = new URL(file, location.href);
  return { name: decodeURIComponent(url.pathname.split("/").pop() ?? ""), url: url.href };
}

/** The file's content, which is kept in `file` for the next use.
 * @param {FileRef} file @param {Progress} [progress] @param {Arrival} [arrival] */
export async function download(file, progress, arrival) {
  file.blob ??= await fetchBlob(file.name, file.url ?? "", progress, arrival);
  return file.blob;
}

/** A file that `file` names by its path. @param {FileRef} file @param {string} path @returns {FileRef} */
export function beside(file, path) {
  const { others = [] } = file;
  const folder = path.replace(/[^/]*$/, "");
  const name = file.name.replace(/[^/]*$/, "") + path;
  const blob =
    others.find((other) => other.name === path) ??
    others.find((other) => other.name === path.slice(folder.length));
  if (blob) {
    const inside = others.filter((other) => other.name.startsWith(folder));
    const renamed = inside.map((other) => new File([other], other.name.slice(folder.length)));
    return { name, blob, others: renamed };
  }
  const url = file.url && new URL(path, file.url).href;
  // A file must not be able to send the page to another host or folder.
  if (url && file.url && url.startsWith(new URL(".", file.url).href)) return { name, url };
  throw new InputError(file.name, `needs the file ${path}`, "Open them together");
}

/** @param {FileRef} file @returns {Promise<Source>} */
export async function sourceOf(file) {
  const sibling = async (/** @type {string} */ path) => download(beside(file, path));
  return { name: file.name, blob: await download(file), sibling };
}

/** @param {string} name @param {string} url @param {Progress} [progress] @param {Arrival} [arrival] */
async function fetchBlob(name, url, progress, arrival) {
  /** @param {string} why @returns {never} */
  const fail = (why) => {
    const isForeign = why === "no answer" && new URL(url).origin !== location.origin;
    const remedy = `Check that its server runs${isForeign ? " and allows other sites (CORS)" : ""}`;
    throw new InputError(name, `could not be downloaded (${why})`, remedy);
  };
  const stop = new AbortController();
  const patience = () => setTimeout(() => stop.abort(), STALL_MILLISECONDS);
  let timer = patience();
  const response = await fetch(url, { signal: stop.signal }).catch(() => fail("no answer"));
  if (!response.ok || !response.body) return fail(`status ${response.status}`);
  const size = Number(response.headers.get("Content-Length"));
  let received = 0;
  const counter = new TransformStream({
    transform(part, controller) {
      clearTimeout(timer);
      timer = patience();
      received += part.length;
      if (size) progress?.("Downloading", Math.min(received / size, 1));
      arrival?.(part);
      controller.enqueue(part);
    },
  });
  const blob = new Response(response.body.pipeThrough(counter)).blob();
  return blob.catch(() => fail("cut short")).finally(() => clearTimeout(timer));
}
