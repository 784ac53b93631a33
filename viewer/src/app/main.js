// Puts the page together. `window.splatkit` resolves to its parts once the scene has been opened.

/** @import { Renderer } from "../core/frame.js" */
/** @import { Manifest } from "./manifest.js" */
import { InputError } from "../core/errors.js";
import { GlRenderer } from "../gl/renderer.js";
import { requestDevice } from "../gpu/device.js";
import { GpuRenderer } from "../gpu/renderer.js";
import { refer } from "../loading/files.js";
import { keepToHostsOf } from "../loading/hosts.js";
import { connectCameras } from "./cameras.js";
import { Controls } from "./controls.js";
import { CropTool } from "./crop-tool.js";
import { element, setTitle } from "./dom.js";
import { acceptFiles } from "./dropped.js";
import { connectEditor } from "./editor.js";
import { Edits } from "./edits.js";
import { Library } from "./library.js";
import { Link } from "./link.js";
import { readManifest, referTo } from "./manifest.js";
import { Navigation } from "./navigation.js";
import { showError } from "./notices.js";
import { Overlay } from "./overlay.js";
import { connectPanel } from "./panel.js";
import { connectPhotos } from "./photos.js";
import { Saving } from "./saving.js";
import { SelectTool } from "./select-tool.js";
import { Settings } from "./settings.js";
import { connectSharing } from "./sharing.js";
import { connectSize } from "./size-control.js";
import { Stage } from "./stage.js";
import { Surveyor } from "./survey/index.js";
import { connectToolbar } from "./toolbar.js";

/**
 * @typedef {object} App
 * @property {Stage} stage
 * @property {Navigation} navigation
 * @property {Controls} controls
 * @property {Edits} edits
 * @property {Library} library
 * @property {Saving} saving
 * @property {Link} link
 * @property {SelectTool} select
 * @property {CropTool} crop
 * @property {Settings} settings
 * @property {Set<(context: CanvasRenderingContext2D) => void>} painters Draw over every frame.
 * @property {() => void} repaint Runs them, and the tool's, without drawing the scene again.
 */

async function start() {
  const manifest = await readManifest();
  const canvas = /** @type {HTMLCanvasElement} */ (element("view"));
  const query = new URLSearchParams(location.search);
  // A page that came without a scene shows the one that its link names.
  const model = manifest.files.length ? null : query.get("model");
  if (model) manifest.files = [{ url: "", ...refer(model) }];
  keepToHostsOf(manifest.files.map(({ url }) => url));
  const device = query.get("renderer") === "webgl" ? null : await requestDevice();
  const renderer = device ? new GpuRenderer(device, canvas) : fallBack(canvas);
  if (!renderer && manifest.server)
    return location.replace(`${manifest.server}?why=no-webgl${location.hash}`);
  if (!renderer) {
    const remedy = "Switch on its hardware acceleration";
    throw new InputError("This browser", "has neither WebGPU nor WebGL2", remedy);
  }
  const app = assemble(canvas, renderer, manifest);
  const { stage, navigation, library } = app;

  const gaussians = Number(query.get("budget"));
  if (gaussians > 0) Object.assign(stage.budget, { gaussians, frameRate: 0 });
  if (manifest.title) setTitle(manifest.title);
  if (manifest.server) Object.assign(element("server"), { href: manifest.server, hidden: false });
  if (manifest.framing) navigation.startAt(manifest.framing);
  if (manifest.background) stage.background = manifest.background;
  library.given = { view: Boolean(manifest.framing), background: Boolean(manifest.background) };
  stage.changed();
  await library.open(manifest.files.map(referTo));
  if (manifest.files.length) {
    app.settings.restore(manifest);
    app.link.start();
  }
  return app;
}

/** @param {HTMLCanvasElement} canvas */
function fallBack(canvas) {
  const gl = canvas.getContext("webgl2", {
    alpha: false,
    antialias: false,
    depth: false,
    powerPreference: "high-performance",
  });
  return gl && new GlRenderer(gl);
}

/** @param {HTMLCanvasElement} canvas @param {Renderer} renderer @param {Manifest} manifest @returns {App} */
function assemble(canvas, renderer, manifest) {
  const stage = new Stage(canvas, renderer, showError);
  const navigation = new Navigation(stage, manifest.cameras);
  const controls = new Controls(stage, navigation);
  const edits = new Edits(stage);
  const settings = new Settings();
  const link = new Link(stage, settings);
  const library = new Library({ stage, navigation, link });
  const overlay = new Overlay(/** @type {HTMLCanvasElement} */ (element("overlay")));
  /** @type {App["painters"]} */
  const lasting = new Set();
  const repaint = () => {
    const painters = [...lasting];
    const { tool } = controls;
    if (tool) painters.push((context) => tool.paint(context));
    overlay.repaint(painters);
  };
  stage.addEventListener("frame", repaint);
  const app = {
    stage,
    navigation,
    controls,
    edits,
    library,
    select: new SelectTool(stage, edits, repaint),
    crop: new CropTool(stage),
    saving: new Saving(stage, edits),
    link,
    settings,
    painters: lasting,
    repaint,
  };
  // First, so that the panel counts the Gaussians that are then drawn.
  connectSize(stage, settings);
  connectToolbar(app);
  connectEditor(app);
  connectSharing(app, manifest);
  connectCameras(app);
  connectPhotos(app);
  connectPanel(app);
  acceptFiles((files) => library.open(files, true));
  return Object.assign(app, { surveyor: new Surveyor(app, manifest) });
}

addEventListener("unhandledrejection", ({ reason }) => showError(reason));
Object.assign(window, { splatkit: start().catch(showError) });
