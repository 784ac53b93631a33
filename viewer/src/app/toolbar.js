// The buttons at the bottom, the bar of options above them, and their keys.

/** @import { Tool } from "./controls.js" */
/** @import { App } from "./main.js" */
import { invert } from "../core/algebra.js";
import { SELECTED } from "../core/packed.js";
import { control, counted, element, fromHtml, isTyping, saveAs, setPressed } from "./dom.js";
import { stemOf } from "./library.js";
import { showError } from "./notices.js";

/** Each key presses a button. @type {Record<string, string>} */
const SHORTCUTS = {
  o: "orbit",
  v: "fly",
  f: "home",
  r: "rectangle",
  l: "lasso",
  b: "brush",
  c: "crop",
  i: "invert",
  delete: "delete",
  backspace: "delete",
  enter: "apply-crop",
  p: "screenshot",
  " ": "play",
  "[": "previous-camera",
  "]": "next-camera",
  "?": "help",
  m: "toggle-panel",
  "ctrl+z": "undo",
  "ctrl+shift+z": "redo",
  "ctrl+y": "redo",
  "ctrl+s": "save",
  "ctrl+o": "open",
};
const SHAPES = /** @type {const} */ (["rectangle", "lasso", "brush"]);

/**
 * Gives a tool a button, which is there for viewers too.
 * @param {App} app @param {Tool} tool
 * @param {object} button
 * @param {string} button.id
 * @param {string} button.name One word.
 * @param {string} button.icon SVG shapes within 24 by 24.
 * @param {string} button.key
 * @param {HTMLElement} [button.options] Shown above the buttons while the tool is in use.
 */
export function addTool({ stage, controls }, tool, { id, name, icon, key, options }) {
  const button = fromHtml(
    `<button type="button" id="${id}" title="${name} (${key.toUpperCase()})">
      <svg viewBox="0 0 24 24" aria-hidden="true">${icon}</svg><span>${name}</span>
    </button>`,
  );
  button.onclick = () => controls.use(controls.tool === tool ? null : tool);
  element("tools").append(button);
  SHORTCUTS[key] = id;
  if (options) {
    options.classList.add("card", "options");
    options.hidden = true;
    document.querySelector("footer nav")?.before(options);
  }
  stage.addEventListener("change", () => {
    setPressed(button, controls.tool === tool);
    if (options) options.hidden = controls.tool !== tool;
  });
}

/** @param {App} app */
export function connectToolbar(app) {
  const { stage, controls, navigation, edits, library, select, crop } = app;
  const use = controls.use.bind(controls);
  /** @param {boolean} isFlying */
  const travel = (isFlying) => {
    controls.isFlying = isFlying;
    use(null);
  };
  /** @type {Record<string, () => unknown>} */
  const actions = {
    orbit: () => travel(false),
    fly: () => travel(true),
    home: () => navigation.goHome(),
    crop: () => use(controls.tool === crop ? null : crop),
    "reset-crop"() {
      crop.reset();
      use(crop);
    },
    "apply-crop"() {
      edits.crop(invert(crop.matrix));
      use(null);
    },
    invert: () => edits.invertSelection(),
    deselect: () => edits.clearSelection(),
    delete: () => edits.deleteSelection(),
    undo: () => edits.undo(),
    redo: () => edits.redo(),
    save: () => library.save(),
    open: () => element("chooser").click(),
    browse: () => element("chooser").click(),
    async screenshot() {
      saveAs(await stage.screenshot(), `${stemOf(stage.scene.items[0]?.file.name ?? "view")}.png`);
    },
    fullscreen: () =>
      document.fullscreenElement
        ? document.exitFullscreen()
        : document.documentElement.requestFullscreen(),
    help: () => /** @type {HTMLDialogElement} */ (element("keys")).showModal(),
    play() {
      stage.clock.isPlaying = !stage.clock.isPlaying;
      stage.changed();
    },
  };
  for (const shape of SHAPES) {
    actions[shape] = () => {
      const isInUse = controls.tool === select && select.shape === shape;
      select.shape = shape;
      use(isInUse ? null : select);
    };
  }
  for (const [id, action] of Object.entries(actions))
    element(id).onclick = () => Promise.resolve(action()).catch(showError);
  element("fullscreen").hidden = !document.fullscreenEnabled;

  control("brush-size").oninput = () => {
    select.brushSize = control("brush-size").valueAsNumber;
  };
  control("crop-turn").oninput = () => {
    crop.turn = control("crop-turn").valueAsNumber;
    crop.preview();
  };
  control("time").oninput = () => {
    Object.assign(stage.clock, { time: control("time").valueAsNumber, isPlaying: false });
    stage.changed();
  };
  stage.addEventListener("frame", () => {
    control("time").valueAsNumber = stage.clock.time;
  });
  stage.addEventListener("change", () => refresh(app));
  // A button that kept the focus after a click would swallow Space and Enter.
  addEventListener(
    "click",
    ({ target, detail }) => detail && /** @type {Element} */ (target).closest("button")?.blur(),
  );
  addEventListener("keydown", (event) => {
    if (isTyping(event) || element("keys").matches("[open]")) return;
    if (event.key !== "Escape") pressButtonFor(event);
    else if (controls.tool) use(null);
    else edits.clearSelection();
  });
}

/** @param {KeyboardEvent} event */
function pressButtonFor(event) {
  const { key, ctrlKey, metaKey, shiftKey, target } = event;
  if (
    target instanceof Element &&
    target.matches("button, a, summary, input[type=checkbox]") &&
    [" ", "Enter"].includes(key)
  )
    return;
  const modifiers = ctrlKey || metaKey ? `ctrl+${shiftKey ? "shift+" : ""}` : "";
  const button = document.getElementById(SHORTCUTS[modifiers + key.toLowerCase()] ?? "");
  if (!button || button.closest(".options[hidden]")) return;
  event.preventDefault();
  button.click();
}

/** @param {App} app */
function refresh({ stage, controls, edits, select, crop }) {
  const { tool, isFlying } = controls;
  const { stored } = stage.scene;
  const selected = stored.reduce(
    (sum, layer) => sum + (layer.visible ? edits.count(layer, SELECTED) : 0),
    0,
  );
  setPressed(element("orbit"), !tool && !isFlying);
  setPressed(element("fly"), !tool && isFlying);
  setPressed(element("crop"), tool === crop);
  for (const shape of SHAPES) setPressed(element(shape), tool === select && select.shape === shape);
  for (const id of [...SHAPES, "crop", "save"]) control(id).disabled = !stored.length;
  for (const id of ["delete", "deselect"]) control(id).disabled = !selected;
  control("undo").disabled = !edits.done.length;
  control("redo").disabled = !edits.undone.length;
  control("crop-turn").valueAsNumber = crop.turn;
  element("select-options").hidden = tool !== select && !selected;
  element("brush-option").hidden = tool !== select || select.shape !== "brush";
  element("selected").textContent = selected
    ? `${counted(selected, "Gaussian")} selected`
    : "Drag to select. Shift adds, Ctrl removes.";
  element("crop-options").hidden = tool !== crop;
  element("timeline").hidden = !stage.isAnimated;
  element("play")
    .querySelector("use")
    ?.setAttribute("href", stage.clock.isPlaying ? "#i-pause" : "#i-play");
}
