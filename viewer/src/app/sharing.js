// The card that gives the page a title, a background and a start view, and hands it on.

/** @import { Progress } from "../loading/files.js" */
/** @import { App } from "./main.js" */
/** @import { Manifest } from "./manifest.js" */
/** @import { Item } from "./scene.js" */
import { clamp } from "../core/algebra.js";
import { InputError } from "../core/errors.js";
import { Layer } from "../core/layer.js";
import { isStreamed } from "../formats/lod-meta.js";
import { download } from "../loading/files.js";
import { control, onClick, saveAs, setTitle, stemOf } from "./dom.js";
import { formatView, parseView } from "./link.js";
import { isFirstOf, pageWith } from "./manifest.js";
import { copy, showNote, withProgress } from "./notices.js";
import { isModel } from "./saving.js";
import { numbersIn } from "./settings.js";

/** Formats that are small as they are, and in one file. */
const COMPACT = /\.(skz|spz|sog)$/i;

/** @param {App} app @param {Manifest} manifest */
export function connectSharing(app, manifest) {
  const { stage, navigation, settings, link } = app;
  const [title, background] = [control("page-title"), control("background")];
  settings.add("title", { get: () => title.value, set: (text) => setTitle(String(text)) });
  settings.add("background", {
    get: () => stage.background.map((part) => Number(part.toFixed(4))),
    set: (color) => Object.assign(stage, { background: numbersIn(color, 3) }),
  });
  settings.add("start", {
    get: () => formatView(navigation.home),
    set: (text) => navigation.setHome(parseView(text) ?? navigation.home),
  });

  title.oninput = () => setTitle(title.value);
  background.oninput = () => {
    stage.background = [1, 3, 5].map(
      (at) => Number.parseInt(background.value.slice(at, at + 2), 16) / 255,
    );
    stage.invalidate();
  };
  title.onchange = background.onchange = () => link.write();
  stage.addEventListener("change", () => {
    const bytes = stage.background.map((value) => Math.round(255 * clamp(value, 0, 1)));
    background.value = `#${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
  });

  const settle = () => {
    if (control("start-here").checked) navigation.setHome(stage.rig.viewpoint);
    link.write();
  };
  onClick({
    "copy-link"() {
      settle();
      return copy(location.href, "the link");
    },
    "save-page"() {
      settle();
      const name = `${title.value.trim() || "scene"}.html`;
      return withProgress(name, (progress) => savePage(app, manifest, name, progress));
    },
    async screenshot() {
      saveAs(await stage.screenshot(), `${stemOf(stage.scene.items[0]?.file.name ?? "view")}.png`);
    },
  });
}

/** All that is on screen, as one file. Nothing that was hidden or deleted goes in, and no photo.
 * @param {App} app @param {Manifest} given @param {string} name @param {Progress} progress */
async function savePage(app, given, name, progress) {
  const { stage, navigation, settings } = app;
  const items = stage.scene.items.filter(({ content }) => content.visible);
  if (!items.length) throw new InputError(name, "would show nothing", "Show a model first");
  const values = settings.values;
  await app.saving.ready;
  const files = [];
  for (const item of items)
    files.push({ name: item.file.name, ...(await fileOf(app, item, progress)) });
  // The map and the cameras are those of the page's first model, and stay behind if that does.
  const hasFirst = isFirstOf(items[0].file, given);
  const map = hasFirst ? given.map : null;
  const cameras = (hasFirst ? navigation.cameras : []).map((camera, index) => ({
    ...camera,
    name: `Camera ${index + 1}`,
    photo: null,
  }));
  const placements = items.map(({ placement }) => placement);
  const manifest = { ...values, framing: navigation.home, cameras, map, placements, hidden: null };
  const page = await pageWith(manifest, files, progress);
  saveAs(page, name);
  for (const { markSaved } of files) markSaved?.();
  const isOnAMap = map?.place || Math.hypot(...navigation.home.target) > 1e4;
  const place = isOnAMap ? " Its map coordinates show where it was taken." : "";
  showNote(`Saved ${name} (${(page.size / 1e6).toFixed(1)} MB).${place}`);
}

/** @param {App} app @param {Item} item @param {Progress} progress
 * @returns {Promise<{ blob: Blob, markSaved?: () => unknown }>} */
async function fileOf({ saving }, item, progress) {
  const { file, body } = item;
  if (isModel(item) && (saving.isEdited(item) || !COMPACT.test(file.name)))
    return saving.write(item, { format: "skz" }, progress);
  if (isStreamed(file.name)) {
    const remedy = "Share its link, or export a page from the model that it was made from";
    throw new InputError(file.name, "is streamed, so the page never holds all of it", remedy);
  }
  if (!isModel(item) && (!body || body instanceof Layer))
    throw new InputError(file.name, "needs the ONNX runtime, which a saved page lacks", "Hide it");
  const blob = await download(file);
  if (/\.gltf$/i.test(file.name) && /"uri"\s*:\s*"(?!data:)/.test(await blob.text()))
    throw new InputError(file.name, "is in several files", "Hide it, or open it as a .glb");
  return { blob };
}
