/** @import { Tool } from "./controls.js" */
/** @import { Edits } from "./edits.js" */
/** @import { Stage } from "./stage.js" */
import { ACCENT } from "./overlay.js";

/** Selects every Gaussian whose centre lies within a drawn shape, however far behind it.
 * @implements {Tool} */
export class SelectTool {
  /** @type {"rectangle" | "lasso" | "brush"} */
  shape = "rectangle";
  brushSize = 40;
  isRemoving = false;
  /** @type {number[][]} */
  #points = [];
  /** @type {number[] | null} */
  #pointer = null;

  /** @param {Stage} stage @param {Edits} edits @param {() => void} repaint */
  constructor(stage, edits, repaint) {
    this.stage = stage;
    this.edits = edits;
    this.repaint = repaint;
  }

  /** A clip holds still, so that what is drawn around is what gets selected. @param {boolean} isInUse */
  toggle(isInUse) {
    if (isInUse) this.stage.clock.isPlaying = false;
    this.#pointer = null;
  }

  /** @type {Tool["hover"]} */
  hover(x, y) {
    this.#pointer = [x, y];
    if (this.shape === "brush") this.repaint();
    return "crosshair";
  }

  /** @type {Tool["grab"]} */
  grab(x, y, { shiftKey, ctrlKey, metaKey, pointerType }) {
    // A finger has no Shift key, so its strokes add up.
    const isAdding = shiftKey || pointerType !== "mouse";
    const how = ctrlKey || metaKey || this.isRemoving ? "remove" : isAdding ? "add" : "set";
    this.#points = [[x, y]];
    return {
      move: (x, y) => {
        this.#pointer = [x, y];
        this.#points.push(this.#pointer);
        this.repaint();
      },
      end: (isCancelled) => {
        if (!isCancelled) this.#select(how);
        this.#points = [];
        this.repaint();
      },
    };
  }

  /** @type {Tool["paint"]} */
  paint(context) {
    context.fillStyle = context.strokeStyle = `${ACCENT}50`;
    if (this.#points.length) this.#fill(context);
    if (this.shape === "brush" && this.#pointer) {
      context.beginPath();
      context.arc(this.#pointer[0], this.#pointer[1], this.brushSize / 2, 0, 2 * Math.PI);
    }
    Object.assign(context, { strokeStyle: ACCENT, lineWidth: 1.5 });
    context.stroke();
  }

  /** @param {CanvasRenderingContext2D | OffscreenCanvasRenderingContext2D} context */
  #fill(context) {
    const [first, last] = [this.#points[0], this.#points[this.#points.length - 1]];
    const corners = [first, [last[0], first[1]], last, [first[0], last[1]]];
    // A line of no length would be skipped, and a click with the brush must count.
    context.moveTo(first[0] + 0.01, first[1]);
    for (const [x, y] of this.shape === "rectangle" ? corners : this.#points) context.lineTo(x, y);
    if (this.shape === "brush") {
      Object.assign(context, { lineWidth: this.brushSize, lineCap: "round", lineJoin: "round" });
      context.stroke();
    } else {
      context.closePath();
      context.fill();
    }
  }

  /** @param {"set" | "add" | "remove"} how */
  #select(how) {
    const { worldToCamera, fx, fy, cx, cy, width, height, near } = this.stage.view;
    const mask = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
    if (!mask) return;
    this.#fill(mask);
    const { data } = mask.getImageData(0, 0, width, height);
    /** @type {import("./edits.js").Region} */
    const region = (x, y, z) => {
      const column = Math.floor((fx * x) / z + cx);
      const line = Math.floor((fy * y) / z + cy);
      return (
        z >= near && column >= 0 && column < width && data[4 * (line * width + column) + 3] > 127
      );
    };
    this.edits.select(worldToCamera, region, how);
  }
}
