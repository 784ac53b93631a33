/** @import { Vector } from "../core/algebra.js" */
/** @import { View } from "../core/view.js" */
import { add, subtract, transform } from "../core/algebra.js";
import { toPixel } from "../core/view.js";

export const ACCENT = "#ff8a3d";

/** Lines and handles, drawn over the scene in CSS pixels. */
export class Overlay {
  /** @param {HTMLCanvasElement} canvas */
  constructor(canvas) {
    this.canvas = canvas;
    this.context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  }

  /** Hidden while it has nothing to show, which spares the browser a layer.
   * @param {((context: CanvasRenderingContext2D) => void)[]} painters */
  repaint(painters) {
    const { canvas, context } = this;
    canvas.hidden = !painters.length;
    if (canvas.hidden) return;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    for (const paint of painters) {
      context.save();
      context.beginPath();
      paint(context);
      context.restore();
    }
  }
}

/** Adds what is in front of the camera of a line between two world points.
 * @param {CanvasRenderingContext2D} context @param {View} view @param {Vector} a @param {Vector} b */
export function addLine(context, view, a, b) {
  const [near, far] = [a, b]
    .map((point) => transform(view.worldToCamera, point))
    .sort((p, q) => p[2] - q[2]);
  if (far[2] <= view.near) return;
  const hidden = near[2] < view.near ? (view.near - near[2]) / (far[2] - near[2]) : 0;
  const [from, to] = [add(near, subtract(far, near), hidden), far].map((point) =>
    toPixel(view, point),
  );
  context.moveTo(from[0], from[1]);
  context.lineTo(to[0], to[1]);
}

/** Where a world point shows, or null if it is behind the camera. @param {View} view @param {Vector} point */
export function pixelOf(view, point) {
  const local = transform(view.worldToCamera, point);
  return local[2] > view.near ? toPixel(view, local) : null;
}
