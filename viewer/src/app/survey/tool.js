// Placing and moving the points of marks, by mouse or by finger.

/** @import { Vector } from "../../core/algebra.js" */
/** @import { Mark } from "../../core/survey.js" */
/** @import { Drag, Tool } from "../controls.js" */
/** @import { App } from "../main.js" */
/** @import { Notebook } from "./notebook.js" */
import { POINTS } from "../../core/survey.js";
import { showError } from "../notices.js";
import { pixelOf } from "../overlay.js";
import { pick } from "../picking.js";

/** @typedef {Mark["kind"] | "scale" | "level" | "view"} Mode */

/** How many points each mode takes before it is done, or asks for more to be typed.
 * @type {(mode: Mode) => number} */
const mostPoints = (mode) => ({ ...POINTS, scale: [2, 2], level: [3, 3], view: [0, 0] })[mode][1];
const REACH_PIXELS = { mouse: 8, finger: 20 };
const DRAG_PIXELS = 5;

/** @implements {Tool} */
export class SurveyTool {
  /** @type {Mode} */
  mode = "distance";
  /** The points so far, in the capture's coordinates. @type {Vector[]} */
  draft = [];
  /** The mark whose results show, by its place in the survey. */
  chosen = -1;
  /** A mark, and how it looks while one of its points is dragged. @type {[Mark, Mark] | null} */
  dragged = null;
  /** Whether the last tap found no surface. */
  hasMissed = false;
  /** Resolves once all taps so far have been followed. */
  settled = Promise.resolve();
  /** @type {Notebook | null} */
  notebook = null;

  /** @param {App} app @param {() => void} onChange */
  constructor({ stage }, onChange) {
    this.stage = stage;
    this.onChange = onChange;
  }

  /** Whether the draft waits for a name or a length. */
  get isAsking() {
    return (
      ["label", "scale", "view"].includes(this.mode) && this.draft.length === mostPoints(this.mode)
    );
  }

  /** @param {Mode} mode */
  start(mode = this.mode) {
    Object.assign(this, { mode, draft: [], chosen: -1, hasMissed: false });
    this.onChange();
  }

  toggle() {
    this.start();
  }

  /** Marks are painted whether the tool is in use or not. */
  paint() {}

  /** @param {number} x @param {number} y */
  hover(x, y) {
    return this.#pointAt(x, y, REACH_PIXELS.mouse) ? "move" : "crosshair";
  }

  /** @param {number} x @param {number} y */
  tap(x, y) {
    const { view, scene } = this.stage;
    this.#inTurn(async () => {
      // A coarse level, shown until the fine one arrives, is no surface to measure on.
      while (scene.streams.some(({ isLoading }) => isLoading))
        await new Promise(requestAnimationFrame);
      const point = this.#surfaceAt(x, y, view);
      this.hasMissed = !point;
      if (point) this.#add(point);
    });
  }

  /** A point that is there already can be dragged. A tap uses it again.
   * @param {number} x @param {number} y @param {PointerEvent} event @returns {Drag | null} */
  grab(x, y, { pointerType }) {
    const found = this.#pointAt(x, y, REACH_PIXELS[pointerType === "touch" ? "finger" : "mouse"]);
    if (!found) return null;
    const { mark, index, point, pixel } = found;
    let hasMoved = false;
    return {
      move: (toX, toY) => {
        hasMoved ||= Math.hypot(toX - x, toY - y) > DRAG_PIXELS;
        // It keeps its distance from the finger, which would hide it.
        const to = hasMoved && this.#surfaceAt(pixel[0] + toX - x, pixel[1] + toY - y);
        if (!to) return;
        if (mark) this.dragged = [mark, { ...mark, points: mark.points.with(index, to) }];
        else this.draft = this.draft.with(index, to);
        this.onChange();
      },
      end: (isCancelled) => {
        const { dragged } = this;
        this.dragged = null;
        if (dragged && !isCancelled) this.#put(dragged[1], dragged[0]);
        if (!hasMoved && !isCancelled) this.#inTurn(async () => this.#add(point));
        this.onChange();
      },
    };
  }

  /** Ends an area, or what waits for `answer`: a name, or a length in metres.
   * @param {string | number} [answer] */
  finish(answer = "") {
    const { mode, draft, notebook } = this;
    if (!notebook || (mode === "area" ? draft.length < POINTS.area[0] : !this.isAsking)) return;
    if (mode === "scale") {
      notebook.change({ calibration: notebook.frame.scaled(draft, Number(answer)) });
    } else if (mode === "view") this.#keepView(notebook, String(answer));
    else this.#put({ kind: /** @type {"area"} */ (mode), name: String(answer), points: draft });
    this.draft = [];
    this.onChange();
  }

  /** The draft's last point, or else the survey's last change. */
  undo() {
    if (this.draft.length) this.draft = this.draft.slice(0, -1);
    else this.notebook?.undo();
    this.onChange();
  }

  /** @param {Vector} point */
  #add(point) {
    const { mode, notebook } = this;
    const again = this.draft.indexOf(point);
    if (again >= 0 && mode === "area") return this.finish();
    if (!notebook || again >= 0 || mode === "view") return;
    const points = [...(this.isAsking ? [] : this.draft), point];
    this.draft = points;
    this.chosen = -1;
    if (points.length < mostPoints(mode) || this.isAsking) return;
    this.draft = [];
    if (mode === "level") {
      const eye = notebook.fromWorld(this.stage.rig.viewpoint.position);
      notebook.change({ calibration: notebook.frame.levelled(points, eye) });
    } else this.#put({ kind: /** @type {"point"} */ (mode), name: "", points });
  }

  /** @param {Mark} mark @param {Mark} [old] The one that it replaces. */
  #put(mark, old) {
    const marks = this.notebook?.survey.marks ?? [];
    const named = { ...mark, name: mark.name || freeName(mark.kind, marks) };
    this.chosen = old && marks.includes(old) ? marks.indexOf(old) : marks.length;
    this.notebook?.change({ marks: marks.toSpliced(this.chosen, 1, named) });
  }

  /** @param {Notebook} notebook @param {string} name */
  #keepView(notebook, name) {
    const { position, target, up, fieldOfView, roll } = this.stage.rig.viewpoint;
    const { viewpoints } = notebook.survey;
    const view = {
      name: name || freeName("view", viewpoints),
      position: notebook.fromWorld(position),
      target: notebook.fromWorld(target),
      up: notebook.fromWorld(up, 0),
      field_of_view: fieldOfView,
      roll,
    };
    notebook.change({ viewpoints: [...viewpoints, view] });
  }

  /** @param {number} x @param {number} y */
  #surfaceAt(x, y, view = this.stage.view) {
    const point = pick(this.stage.scene, view, x, y);
    return point && this.notebook?.fromWorld(point);
  }

  /** The nearest point within `reach` of a pixel. @param {number} x @param {number} y @param {number} reach */
  #pointAt(x, y, reach) {
    const { notebook, draft } = this;
    if (!notebook) return undefined;
    const { view } = this.stage;
    return [null, ...notebook.survey.marks]
      .flatMap((mark) =>
        (mark?.points ?? draft).map((point, index) => {
          const pixel = pixelOf(view, notebook.toWorld(point)) ?? [Infinity, Infinity];
          return { mark, index, point, pixel, gap: Math.hypot(pixel[0] - x, pixel[1] - y) };
        }),
      )
      .filter(({ gap }) => gap < reach)
      .sort((a, b) => a.gap - b.gap)[0];
  }

  /** @param {() => Promise<void>} task */
  #inTurn(task) {
    this.settled = this.settled
      .then(() => this.notebook?.opened)
      .then(task)
      .catch(showError)
      .then(this.onChange);
  }
}

/** Such as "Area 2". @param {string} kind @param {{ name: string }[]} others */
function freeName(kind, others) {
  for (let number = 1; ; number++) {
    const name = `${kind[0].toUpperCase()}${kind.slice(1)} ${number}`;
    if (!others.some((other) => other.name === name)) return name;
  }
}
