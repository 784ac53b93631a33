// The buttons at the bottom, the bars of options above them, and their keys.

/** @import { Tool } from "./controls.js" */
/** @import { App } from "./main.js" */
import { control, element, fromHtml, isTyping, onClick, setPressed } from "./dom.js";

/** Each key presses a button. @type {Record<string, string>} */
const SHORTCUTS = {
  o: "orbit",
  v: "fly",
  f: "home",
  t: "turn",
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
  "\\": "toggle-photo",
  "?": "help",
  m: "toggle-panel",
  "ctrl+z": "undo",
  "ctrl+shift+z": "redo",
  "ctrl+y": "redo",
  "ctrl+s": "save",
  "ctrl+o": "open",
};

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
    element("bars").before(options);
  }
  stage.addEventListener("change", () => {
    setPressed(button, controls.tool === tool);
    if (options) options.hidden = controls.tool !== tool;
  });
}

/** @param {App} app */
export function connectToolbar({ stage, controls, navigation, edits }) {
  /** @param {boolean} isFlying */
  const travel = (isFlying) => {
    controls.isFlying = isFlying;
    controls.use(null);
  };
  /** @param {boolean} isOpen */
  const share = (isOpen) => {
    if (isOpen) {
      navigation.leaveCamera();
      controls.use(null);
    }
    element("sharing").hidden = !isOpen;
    setPressed(element("share"), isOpen);
  };
  onClick({
    orbit: () => travel(false),
    fly: () => travel(true),
    home: () => navigation.goHome(),
    turn: () => navigation.turn(),
    share: () => share(Boolean(element("sharing").hidden)),
    open: () => element("chooser").click(),
    browse: () => element("chooser").click(),
    fullscreen: () =>
      document.fullscreenElement
        ? document.exitFullscreen()
        : document.documentElement.requestFullscreen(),
    help: () => /** @type {HTMLDialogElement} */ (element("keys")).showModal(),
    play() {
      stage.clock.isPlaying = !stage.clock.isPlaying;
      stage.changed();
    },
  });
  element("fullscreen").hidden = !document.fullscreenEnabled;

  control("time").oninput = () => {
    Object.assign(stage.clock, { time: control("time").valueAsNumber, isPlaying: false });
    stage.changed();
  };
  stage.addEventListener("frame", () => {
    control("time").valueAsNumber = stage.clock.time;
  });
  stage.addEventListener("change", () => {
    const { tool, isFlying } = controls;
    const isEmpty = !stage.scene.items.length;
    if (tool || isEmpty || navigation.lookingThrough?.photo) share(false);
    if (tool && isEmpty) controls.use(null);
    setPressed(element("orbit"), !tool && !isFlying);
    setPressed(element("fly"), !tool && isFlying);
    element("bars").hidden = isEmpty;
    element("timeline").hidden = !stage.isAnimated;
    element("play")
      .querySelector("use")
      ?.setAttribute("href", stage.clock.isPlaying ? "#i-pause" : "#i-play");
  });
  // A button that kept the focus after a click would swallow Space and Enter.
  addEventListener(
    "click",
    ({ target, detail }) => detail && /** @type {Element} */ (target).closest("button")?.blur(),
  );
  addEventListener("keydown", (event) => {
    if (isTyping(event) || element("keys").matches("[open]")) return;
    if (event.key !== "Escape") pressButtonFor(event);
    else if (controls.tool) controls.use(null);
    else if (!element("sharing").hidden) share(false);
    else if (!element("comparison").hidden) navigation.leaveCamera();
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
