// Files and folders that a user drops or chooses.

/** @import { FileRef } from "../loading/files.js" */
import { InputError } from "../core/errors.js";
import { isStreamed } from "../formats/lod-meta.js";
import { control } from "./dom.js";
import { showError } from "./notices.js";

/** Images and buffers belong to the meta.json or the .gltf that they come with. */
const COMPANION = /\.(webp|png|jpe?g|bin)$/i;
const SURVEY = /(^|\.)survey\.json$/;
/** What is opened of a folder: the first of these that it has. */
const MAIN_FILES = [
  /(^|\/)lod-meta\.json$/,
  /^(meta\.json|scene\.ply)$/,
  /(^|\/)point_cloud\.ply$/,
  /\.(ply|k?splat|spz|sog|skz|glb|gltf|onnx)$|\/meta\.json$/i,
  /\.safetensors$/,
];
const MOST_FROM_A_FOLDER = 8;

/** @param {(files: FileRef[]) => unknown} open */
export function acceptFiles(open) {
  const chooser = control("chooser");
  chooser.onchange = () => {
    open(referToLoose([...(chooser.files ?? [])]));
    chooser.value = "";
  };
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    addEventListener(type, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop" && event.dataTransfer) referToDropped(event.dataTransfer).then(open);
    });
  }
}

/** @param {DataTransfer} transfer */
async function referToDropped({ items }) {
  // The items can be read only until the first wait.
  const dropped = [...items].map((item) => ({
    entry: item.webkitGetAsEntry(),
    file: item.getAsFile(),
  }));
  const loose = dropped.flatMap(({ entry, file }) => (file && !entry?.isDirectory ? [file] : []));
  const found = referToLoose(loose);
  for (const { entry } of dropped)
    if (entry?.isDirectory)
      await referToFolder(entry).then((files) => found.push(...files), showError);
  return found;
}

/** @param {File[]} files @returns {FileRef[]} */
function referToLoose(files) {
  const others = files.filter(({ name }) => COMPANION.test(name));
  const main = files.filter((file) => !others.includes(file) && !SURVEY.test(file.name));
  return (main.length ? main : files.slice(0, 1)).map((blob) => ({
    name: blob.name,
    blob,
    others,
    survey: surveyOf(blob, files),
  }));
}

/** Where splatkit/formats/survey_file.py keeps it. @param {File} model @param {File[]} files */
function surveyOf({ name }, files) {
  const named = (/** @type {string} */ wanted) => files.find((file) => file.name === wanted);
  const isOfARun = named(name.replace(/[^/]*$/, "config.toml"));
  const sharing = isOfARun ? /(^|\/)scene\.ply$/ : /(^|\/)(scene\.ply|(lod-)?meta\.json)$/;
  return (
    named(`${name}.survey.json`) ??
    (sharing.test(name) ? named(name.replace(sharing, "$1survey.json")) : undefined)
  );
}

/** @param {FileSystemEntry} folder @returns {Promise<FileRef[]>} */
async function referToFolder(folder) {
  const files = await filesUnder(folder, "");
  const matches = MAIN_FILES.map((pattern) => files.filter(({ name }) => pattern.test(name)));
  const kind = matches.findIndex(({ length }) => length);
  if (kind < 0) {
    const remedy =
      "Drop a splat file, a SOG's folder or a run folder. Photos go to `splatkit train`";
    throw new InputError(folder.name, "is a folder without a model", remedy);
  }
  const sorted = matches[kind].sort((a, b) =>
    a.name.localeCompare(b.name, "en", { numeric: true }),
  );
  // The original trainer keeps one point_cloud.ply for each saved step.
  const main = sorted[0].name.endsWith("point_cloud.ply") ? sorted.slice(-1) : sorted;
  if (main.length > MOST_FROM_A_FOLDER)
    throw new InputError(folder.name, `holds ${main.length} models`, "Drop the ones to open");
  return main.map((blob) => {
    const place = blob.name.replace(/[^/]*$/, "");
    const others = files
      .filter(({ name }) => name.startsWith(place))
      .map((file) => new File([file], file.name.slice(place.length)));
    return { name: `${folder.name}/${blob.name}`, blob, others, survey: surveyOf(blob, files) };
  });
}

/** Each is named by its path. @param {FileSystemEntry} folder @param {string} prefix @returns {Promise<File[]>} */
async function filesUnder(folder, prefix) {
  const reader = /** @type {FileSystemDirectoryEntry} */ (folder).createReader();
  const files = [];
  for (;;) {
    /** @type {FileSystemEntry[]} */
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return files;
    for (const entry of batch.filter(({ name }) => !name.startsWith("."))) {
      const path = prefix + entry.name;
      if (entry.isDirectory) files.push(...(await filesUnder(entry, `${path}/`)));
      else {
        const { file } = /** @type {FileSystemFileEntry} */ (entry);
        files.push(new File([await new Promise(file.bind(entry))], path));
      }
    }
  }
}

/** Copies what was dropped, so that renaming or deleting it on disk loses no work. @param {FileRef} file */
export async function detach(file) {
  if (!(file.blob instanceof File) || isStreamed(file.name)) return;
  // One that is too large to copy is still read from the disk.
  const copy = (/** @type {Blob} */ blob) => new Response(blob.stream()).blob().catch(() => blob);
  const companions = /\.(json|gltf)$/i.test(file.name) ? (file.others ?? []) : [];
  file.blob = await copy(file.blob);
  file.others = await Promise.all(
    companions
      .filter(({ name }) => COMPANION.test(name))
      .map(async (other) => new File([await copy(other)], other.name)),
  );
}
