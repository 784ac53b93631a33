// The panel's lists of marks and viewpoints, and the viewpoints' buttons on the picture.

/** @import { Mark, SavedView } from "../../core/survey.js" */
/** @import { App } from "../main.js" */
/** @import { Surveyor } from "./index.js" */
/** @import { Notebook } from "./notebook.js" */
import { add, scale } from "../../core/algebra.js";
import { element, fromHtml, saveAs, stemOf } from "../dom.js";
import { copy } from "../notices.js";
import { addSection } from "../panel.js";

const SECTION = `<p id="survey-frame"></p>
  <div class="row">
    <button type="button" id="survey-copy-all">Copy all</button>
    <button type="button" id="survey-save">Save CSV</button>
    <button type="button" id="survey-reset">Reset scale and level</button>
  </div>
  <p id="survey-kept"></p>
  <ul id="survey-list"></ul>`;
const ENTRY = `<li>
  <div class="row">
    <input type="text" maxlength="200" aria-label="Name">
    <button type="button" class="look" title="Look at it"><svg aria-hidden="true"><use href="#i-eye" /></svg></button>
    <button type="button" class="remove" title="Remove"><svg aria-hidden="true"><use href="#i-close" /></svg></button>
  </div>
  <output></output>
</li>`;

/** @param {App} app @param {Surveyor} surveyor */
export function connectLists(app, surveyor) {
  const section = Object.assign(addSection("Measurements and labels", SECTION), {
    id: "survey",
    hidden: true,
  });
  const views = fromHtml(
    '<div id="viewpoints" class="card" role="group" aria-label="Viewpoints" hidden></div>',
  );
  document.querySelector("footer")?.prepend(views);

  const table = (/** @type {string} */ separator) =>
    surveyor.ruler?.table(surveyor.marks, separator) ?? "";
  element("survey-copy-all").onclick = () => copy(table("\t"), "the table");
  element("survey-save").onclick = () => {
    // Without the byte order mark, Excel misreads all but ASCII.
    const file = new Blob(["\ufeff", table(",")], { type: "text/csv" });
    saveAs(file, `${stemOf(surveyor.notebook?.item.file.name ?? "")}-measurements.csv`);
  };
  element("survey-reset").onclick = () => surveyor.notebook?.change({ calibration: null });

  /** What the lists were made from. To make them anew would end any typing. */
  let listed = "";
  surveyor.addEventListener("change", () => {
    const { notebook, ruler } = surveyor;
    const { marks = [], viewpoints = [], calibration = null } = notebook?.survey ?? {};
    const isInUse = app.controls.tool === surveyor.tool;
    section.hidden = !(marks.length || viewpoints.length || calibration || (notebook && isInUse));
    views.hidden = !viewpoints.length || (isInUse && surveyor.tool.mode !== "view");
    if (!notebook || !ruler) return;
    element("survey-frame").textContent = describeFrame(notebook);
    element("survey-kept").textContent = describeKeeping(notebook);
    element("survey-copy-all").hidden = element("survey-save").hidden = !marks.length;
    element("survey-reset").hidden = !calibration;
    const texts = marks.map((mark) => (mark.kind === "label" ? "" : ruler.text(mark)));
    const content = JSON.stringify([notebook.item.file.name, marks, viewpoints, texts]);
    if (content === listed) return;
    listed = content;
    element("survey-list").replaceChildren(
      ...marks.map((mark, at) =>
        entry(surveyor, "marks", at, texts[at], () => lookAt(surveyor, mark)),
      ),
      ...viewpoints.map((view, at) =>
        entry(surveyor, "viewpoints", at, "", () => goTo(surveyor, view)),
      ),
    );
    views.replaceChildren(
      ...viewpoints.map((view) =>
        Object.assign(fromHtml('<button type="button"></button>'), {
          textContent: view.name,
          onclick: () => goTo(surveyor, view),
        }),
      ),
    );
  });
}

/** @param {Surveyor} surveyor @param {"marks" | "viewpoints"} list @param {number} index
 * @param {string} text @param {() => void} look */
function entry(surveyor, list, index, text, look) {
  const root = fromHtml(ENTRY);
  const part = (/** @type {string} */ selector) =>
    /** @type {HTMLInputElement} */ (root.querySelector(selector));
  const entries = () => /** @type {{ name: string }[]} */ (surveyor.notebook?.survey[list] ?? []);
  const name = Object.assign(part("input"), { value: entries()[index].name });
  name.onchange = () =>
    surveyor.notebook?.change({
      [list]: entries().with(index, { ...entries()[index], name: name.value }),
    });
  part("output").textContent = text;
  part(".look").onclick = look;
  part(".remove").onclick = () => {
    surveyor.tool.chosen = -1;
    surveyor.notebook?.change({ [list]: entries().toSpliced(index, 1) });
  };
  return root;
}

/** @param {Surveyor} surveyor @param {Mark} mark */
function lookAt({ app: { stage }, notebook }, { points }) {
  const middle = scale(
    points.reduce((a, b) => add(a, b)),
    1 / points.length,
  );
  if (notebook) stage.rig.change({ target: notebook.toWorld(middle) });
}

/** It stays level, though it was saved before the scene was. @param {Surveyor} surveyor @param {SavedView} view */
function goTo({ app: { stage }, notebook }, { position, target, field_of_view, roll }) {
  if (!notebook) return;
  stage.rig.goTo({
    position: notebook.toWorld(position),
    target: notebook.toWorld(target),
    up: stage.rig.up,
    fieldOfView: field_of_view,
    roll,
  });
}

/** @param {Notebook} notebook */
function describeFrame({ frame: { calibration, place } }) {
  const { scaled, levelled, on_map, metres } = calibration;
  const size = scaled ? "a known length" : on_map ? "the map" : metres ? "known" : "not set";
  const level = levelled ? "three points" : on_map ? "the map" : "the view's up";
  return `Scale: ${size}. Level: ${level}. ${place?.crs ?? ""}`;
}

/** @param {Notebook} notebook */
function describeKeeping({ survey, kept, storedIn, isAsInFile }) {
  const others = survey.calibration
    ? " For other programs, splatkit export applies the scale and the level."
    : "";
  if (storedIn)
    return survey === kept ? `Changes are kept in ${storedIn}.${others}` : "Not saved yet.";
  return isAsInFile ? "" : `Save keeps these in a copy of the model, and Share in a page.${others}`;
}
