/** @import { Vector } from "../core/algebra.js" */
/** @import { Tool } from "./controls.js" */
/** @import { Stage } from "./stage.js" */
import { add, cross, dot, fromAxes, invert, scale, subtract, transform } from "../core/algebra.js";
import { frontOf } from "../core/vantage.js";
import { rayThrough, toPixel } from "../core/view.js";
import { addLine } from "./overlay.js";
import { DEGREE } from "./rig.js";

/** While the box is being set, what it cuts away stays faintly visible. */
const CROPPED_OPACITY = 0.03;
const AXIS_COLORS = ["#ff6b6b", "#69db7c", "#4dabf7"];
const GRAB_PIXELS = 18;

/** An upright box with a handle on each face. @implements {Tool} */
export class CropTool {
  centre = [0, 0, 0];
  halves = [0, 0, 0];
  /** Degrees about the up direction. */
  turn = 0;

  /** @param {Stage} stage */
  constructor(stage) {
    this.stage = stage;
    let fitted = "";
    // A box is made for the models on screen, as they stand. It does not outlast them.
    stage.addEventListener("change", () => {
      const items = stage.scene.items.filter(({ content }) => content.visible);
      const shown = JSON.stringify([
        stage.rig.up,
        items.map(({ id, placement }) => [id, placement]),
      ]);
      if (shown === fitted) return;
      fitted = shown;
      this.halves = [0, 0, 0];
      if (stage.style.crop) this.preview();
    });
  }

  /** From the box, which spans -1 to 1, to the world. */
  get matrix() {
    const [x, y, z] = this.#axes().map((axis, index) => scale(axis, this.halves[index]));
    return fromAxes(x, y, z, this.centre);
  }

  /** Puts the box around what is in view, with every handle on screen. */
  reset() {
    const { target, distance, fieldOfView } = this.stage.rig.goal;
    const half = 0.6 * distance * Math.sin((fieldOfView * DEGREE) / 2);
    Object.assign(this, { centre: target, halves: [half, half, half], turn: 0 });
  }

  /** @param {boolean} isInUse */
  toggle(isInUse) {
    this.preview(isInUse);
  }

  /** @param {boolean} isShown */
  preview(isShown = true) {
    if (isShown && !this.halves[0]) this.reset();
    Object.assign(this.stage.style, {
      crop: isShown ? invert(this.matrix) : null,
      croppedOpacity: CROPPED_OPACITY,
    });
    this.stage.invalidate();
  }

  /** The handles in front of the camera, the nearest first. */
  handles() {
    const { view } = this.stage;
    const all = this.#axes().flatMap((direction, axis) =>
      [-1, 1].map((side) => {
        const outward = scale(direction, side);
        const point = add(this.centre, outward, this.halves[axis]);
        const seen = transform(view.worldToCamera, point);
        return { axis, outward, point, depth: seen[2], pixel: toPixel(view, seen) };
      }),
    );
    return all.filter(({ depth }) => depth > view.near).sort((a, b) => a.depth - b.depth);
  }

  /** @type {Tool["hover"]} */
  hover(x, y) {
    return this.#handleAt(x, y) ? "move" : "";
  }

  /** @type {Tool["grab"]} */
  grab(x, y) {
    const handle = this.#handleAt(x, y);
    if (!handle) return null;
    const { axis, outward, point } = handle;
    const [centre, half, start] = [
      this.centre,
      this.halves[axis],
      this.#along(point, outward, x, y),
    ];
    return {
      move: (x, y) => {
        const growth = Math.max((this.#along(point, outward, x, y) - start) / 2, -0.99 * half);
        this.halves[axis] = half + growth;
        this.centre = add(centre, outward, growth);
        this.preview();
      },
      end() {},
    };
  }

  /** @type {Tool["paint"]} */
  paint(context) {
    const { matrix } = this;
    const { view } = this.stage;
    const corner = (/** @type {number} */ bits) =>
      transform(
        matrix,
        [1, 2, 4].map((bit) => (bits & bit ? 1 : -1)),
      );
    for (let bits = 0; bits < 8; bits++) {
      for (const bit of [1, 2, 4])
        if (!(bits & bit)) addLine(context, view, corner(bits), corner(bits | bit));
    }
    Object.assign(context, {
      strokeStyle: "#fff",
      lineWidth: 1.5,
      shadowColor: "#000",
      shadowBlur: 3,
    });
    context.stroke();
    for (const { axis, pixel } of this.handles().reverse()) {
      context.beginPath();
      context.arc(pixel[0], pixel[1], 8, 0, 2 * Math.PI);
      context.fillStyle = AXIS_COLORS[axis];
      context.fill();
      context.stroke();
    }
  }

  #axes() {
    const { up } = this.stage.rig;
    const [front, angle] = [frontOf(up), this.turn * DEGREE];
    const first = add(scale(front, Math.cos(angle)), cross(up, front), Math.sin(angle));
    return [first, cross(up, first), up];
  }

  /** @param {number} x @param {number} y */
  #handleAt(x, y) {
    return this.handles().find(({ pixel }) => Math.hypot(pixel[0] - x, pixel[1] - y) < GRAB_PIXELS);
  }

  /** How far along a line it passes closest to a pixel's ray.
   * @param {Vector} point @param {Vector} outward @param {number} x @param {number} y */
  #along(point, outward, x, y) {
    const { origin, direction } = rayThrough(this.stage.view, x, y);
    const [offset, cosine] = [subtract(origin, point), dot(direction, outward)];
    return (
      (dot(offset, outward) - cosine * dot(offset, direction)) / Math.max(1 - cosine * cosine, 0.02)
    );
  }
}
