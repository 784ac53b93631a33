// Measuring, scale and level, labels and viewpoints: joins their parts to the page.

/** @import { Mark } from "../../core/survey.js" */
/** @import { FileRef } from "../../loading/files.js" */
/** @import { App } from "../main.js" */
/** @import { Manifest } from "../manifest.js" */
/** @import { Item } from "../scene.js" */
/** @import { Figure } from "./painting.js" */
import { length, normalize, subtract } from "../../core/algebra.js";
import { Layer } from "../../core/layer.js";
import { commentsOf } from "../../core/survey.js";
import { isFirstOf } from "../manifest.js";
import { showError } from "../notices.js";
import { connectBar } from "./bar.js";
import { connectLists } from "./lists.js";
import { Notebook } from "./notebook.js";
import { paintFigures } from "./painting.js";
import { Ruler } from "./results.js";
import { SurveyTool } from "./tool.js";

/** Measures in the coordinates of the first model that shows. Its event is "change". */
export class Surveyor extends EventTarget {
  /** One of UNITS. */
  unit = "m";
  /** @type {WeakMap<FileRef, Notebook>} */
  #notebooks = new WeakMap();
  /** The up that each notebook's calibration last gave the view. @type {WeakMap<Notebook, string>} */
  #ups = new WeakMap();

  /** @param {App} app @param {Manifest} manifest */
  constructor(app, manifest) {
    super();
    this.app = app;
    this.manifest = manifest;
    this.tool = new SurveyTool(app, () => this.changed());
    app.stage.addEventListener("change", () => this.#followScene());
    connectBar(app, this);
    connectLists(app, this);
  }

  get notebook() {
    return this.tool.notebook;
  }

  /** Heights are along the map's or the level's up, and else along the view's. */
  get ruler() {
    const { notebook } = this;
    if (!notebook) return null;
    const [{ frame }, { rig }] = [notebook, this.app.stage];
    const up = frame.up ?? notebook.fromWorld(rig.up, 0);
    return new Ruler(frame, up, this.unit, length(notebook.fromWorld([rig.sceneSize, 0, 0], 0)));
  }

  /** The survey's marks as they now look. */
  get marks() {
    const [mark, moved] = this.tool.dragged ?? [];
    return this.notebook?.survey.marks.map((each) => (each === mark && moved) || each) ?? [];
  }

  /** The points so far, as the mark that they look most like. @returns {Mark} */
  get draft() {
    const { mode, draft: points } = this.tool;
    const kind =
      mode === "level" ? "area" : mode === "scale" || mode === "view" ? "distance" : mode;
    return { kind, name: "", points };
  }

  changed() {
    const { painters, repaint } = this.app;
    // An overlay with no painter is hidden, which spares the browser a layer.
    if (this.marks.length || this.tool.draft.length) painters.add(this.#paint);
    else painters.delete(this.#paint);
    this.dispatchEvent(new Event("change"));
    repaint();
  }

  #followScene() {
    const shown = this.app.stage.scene.items.filter(({ body }) => body?.visible);
    // All are opened, since Save and Share must write each one's own survey.
    const notebooks = shown.map((item) => this.#notebookOf(item));
    const notebook =
      notebooks.find(({ item }) => item.body instanceof Layer) ?? notebooks[0] ?? null;
    if (notebook === this.notebook) return this.changed();
    this.tool.notebook = notebook;
    this.tool.start();
  }

  /** @param {Item} item */
  #notebookOf(item) {
    const notebook = this.#notebooks.get(item.file) ?? this.#open(item);
    if (notebook.item !== item) {
      // More of the model has arrived, in place of its preview.
      item.comments = notebook.item.comments;
      notebook.item = item;
      this.#follow(notebook);
    }
    return notebook;
  }

  /** @param {Item} item */
  #open(item) {
    const { map, surveys } = this.manifest;
    const { name, url } = item.file;
    const isFirst = isFirstOf(item.file, this.manifest);
    const isServed = url && Object.hasOwn(surveys, name);
    const notebook = new Notebook(item, isFirst ? map : null, isServed ? surveys[name] : undefined);
    notebook.addEventListener("error", (event) =>
      showError(/** @type {CustomEvent} */ (event).detail),
    );
    this.app.saving.waitFor(notebook.opened);
    notebook.addEventListener("change", () => this.#follow(notebook));
    this.#notebooks.set(item.file, notebook);
    return notebook;
  }

  /** Hands its survey to Save, and its level to the view. @param {Notebook} notebook */
  #follow(notebook) {
    const { saving, navigation, stage } = this.app;
    const { item, survey, frame } = notebook;
    item.comments = notebook.isAsInFile ? [] : commentsOf(survey);
    if (survey === notebook.kept) saving.markCommentsKept(item);
    const level = frame.calibration.levelled ? frame.up : null;
    const before = this.#ups.get(notebook) ?? "null";
    this.#ups.set(notebook, `${level}`);
    if (`${level}` !== before && item === stage.scene.items.find(({ body }) => body?.visible)) {
      const own = level ?? frame.up;
      const up = own ? normalize(notebook.toWorld(own, 0)) : navigation.unturned.up;
      if (length(subtract(up, stage.rig.up)) > 1e-6) navigation.setUp(up);
    }
    this.changed();
  }

  /** @param {CanvasRenderingContext2D} context */
  #paint = (context) => {
    const { notebook, ruler, tool, draft } = this;
    if (!notebook || !ruler) return;
    /** @type {(mark: Mark, isChosen: boolean) => Figure} */
    const figureOf = (mark, isChosen) => ({
      kind: mark.kind,
      points: mark.points.map((point) => notebook.toWorld(point)),
      tag: mark.points.length > 1 ? ruler.parts(mark)[0]?.[1] : mark.name,
      isChosen,
    });
    const figures = this.marks.map((mark, index) => figureOf(mark, index === tool.chosen));
    if (draft.points.length) figures.push(figureOf(draft, true));
    paintFigures(context, this.app.stage.view, figures, normalize(notebook.toWorld(ruler.up, 0)));
  };
}
