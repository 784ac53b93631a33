// The Measure button, and the bar that says what to click and what has come of it.

/** @import { App } from "../main.js" */
/** @import { Surveyor } from "./index.js" */
/** @import { Mode } from "./tool.js" */
import { control, element, fromHtml, isTyping, setPressed } from "../dom.js";
import { copy, showError } from "../notices.js";
import { addTool } from "../toolbar.js";
import { UNITS } from "./results.js";

/** Each mode's name, and what to do in it. @type {Record<Mode, string[]>} */
const MODES = {
  point: ["Point", "Pick a point, for its coordinates."],
  distance: ["Distance", "Pick two points."],
  height: ["Height", "Pick two points, for their difference in height."],
  area: ["Area", "Pick the corners in turn, then Done."],
  label: ["Label", "Pick the place for a label."],
  view: ["View", "Move to a view, and name it."],
  scale: ["Scale", "Pick the two ends of a known length."],
  level: ["Level", "From above, pick three points that are level, far apart."],
};
const ICON = '<path d="M2.5 16 16 2.5 21.5 8 8 21.5zM7 11.5l2 2M10 8.5l3 3M13 5.5l2 2"/>';
const BAR = `<form id="survey-bar">
  <div id="survey-modes">${Object.entries(MODES)
    .map(([mode, [name]]) => `<button type="button" id="measure-${mode}">${name}</button>`)
    .join("")}</div>
  <output id="survey-result" aria-live="polite"></output>
  <div class="row">
    <input id="survey-name" type="text" maxlength="200" aria-label="Name" placeholder="Name" autocomplete="off">
    <input id="survey-length" type="number" step="any" min="0" required aria-label="True length" placeholder="True length">
    <select id="survey-unit" aria-label="Unit">${Object.keys(UNITS)
      .map((unit) => `<option>${unit}</option>`)
      .join("")}</select>
    <button type="submit" id="survey-done" class="primary">Done</button>
    <button type="button" id="survey-copy">Copy</button>
    <button type="button" id="survey-undo">Undo</button>
    <button type="button" id="survey-redo">Redo</button>
    <button type="button" id="survey-show" title="All results, to rename, copy or save">List</button>
  </div>
</form>`;

/** @param {App} app @param {Surveyor} surveyor */
export function connectBar(app, surveyor) {
  const { tool } = surveyor;
  const options = fromHtml(BAR);
  addTool(app, tool, { id: "measure", name: "Measure", icon: ICON, key: "u", options });
  for (const mode of /** @type {Mode[]} */ (Object.keys(MODES)))
    element(`measure-${mode}`).onclick = () => tool.start(mode);
  const [name, length, unit] = ["name", "length", "unit"].map((id) => control(`survey-${id}`));
  unit.oninput = () => Object.assign(surveyor, { unit: unit.value }).changed();
  options.onsubmit = (event) => {
    event.preventDefault();
    try {
      const known = length.valueAsNumber * (unit.hidden ? 1 : UNITS[unit.value]);
      tool.finish(tool.mode === "scale" ? known : name.hidden ? "" : name.value.trim());
      name.value = length.value = "";
    } catch (error) {
      showError(error);
    }
  };
  element("survey-copy").onclick = () => copy(element("survey-result").textContent, "the result");
  element("survey-show").onclick = () => {
    if (element("panel").hidden) element("toggle-panel").click();
    element("survey").scrollIntoView();
  };
  element("survey-undo").onclick = () => tool.undo();
  element("survey-redo").onclick = () => tool.notebook?.redo();
  surveyor.addEventListener("change", () => refresh(surveyor));
  // While it is in use, the tool gets these keys before the toolbar does.
  addEventListener(
    "keydown",
    (event) => {
      const action = app.controls.tool === tool && actionFor(event, surveyor);
      if (!action) return;
      event.preventDefault();
      event.stopImmediatePropagation();
      action();
    },
    { capture: true },
  );
}

/** @param {KeyboardEvent} event @param {Surveyor} surveyor */
function actionFor(event, { tool }) {
  const key = event.key.toLowerCase();
  if (key === "escape" && tool.draft.length) return () => tool.start();
  if (isTyping(event)) return null;
  const isCommand = event.ctrlKey || event.metaKey;
  const press = (/** @type {string} */ id) => () => element(`survey-${id}`).click();
  if (isCommand && (key === "z" || key === "y"))
    return press(key === "y" || event.shiftKey ? "redo" : "undo");
  if (key === "backspace" && tool.draft.length) return press("undo");
  return key === "enter" && event.target === document.body && press("done");
}

/** @param {Surveyor} surveyor */
function refresh(surveyor) {
  const { tool, notebook, ruler, marks, draft } = surveyor;
  const { mode, isAsking } = tool;
  control("measure").disabled = !notebook;
  for (const each of Object.keys(MODES)) setPressed(element(`measure-${each}`), each === mode);
  const mark =
    tool.dragged?.[1] ?? (mode === "area" && draft.points.length > 2 ? draft : marks[tool.chosen]);
  const result = (mark && ruler?.text(mark)) ?? "";
  const shown = tool.hasMissed ? "There is no surface there." : result || hintOf(surveyor);
  if (element("survey-result").textContent !== shown) element("survey-result").textContent = shown;

  const { metres = null, on_map = false } = notebook?.frame.calibration ?? {};
  const asksLength = isAsking && mode === "scale";
  ask("survey-name", isAsking && !asksLength, mode === "label");
  ask("survey-length", asksLength, true);
  element("survey-unit").hidden = !(metres || (asksLength && !on_map));
  element("survey-done").hidden = !(isAsking || (mode === "area" && draft.points.length > 2));
  element("survey-copy").hidden = shown !== result;
  control("survey-undo").disabled = !(draft.points.length || notebook?.done.length);
  element("survey-show").hidden = isAsking;
  element("survey-redo").hidden = isAsking || !notebook?.undone.length;
}

/** @param {Surveyor} surveyor */
function hintOf({ tool: { mode, draft, isAsking }, notebook }) {
  const { scaled, levelled } = notebook?.frame.calibration ?? {};
  if (mode === "scale" && isAsking) return "How long is this really?";
  if (mode === "label" && isAsking) return "What is the label to say?";
  const isSet = !draft.length && ((mode === "scale" && scaled) || (mode === "level" && levelled));
  return isSet ? `The ${mode} is set. Pick points to set it anew.` : MODES[mode][1];
}

/** A hidden field is disabled, or it would hold up the form.
 * @param {string} id @param {boolean} isAsked @param {boolean} takesFocus */
function ask(id, isAsked, takesFocus) {
  const field = control(id);
  const isNew = isAsked && field.hidden;
  field.hidden = field.disabled = !isAsked;
  if (isNew && takesFocus) field.focus();
}
