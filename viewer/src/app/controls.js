// Moving the camera by mouse, touch and keys.

/** @import { Navigation } from "./navigation.js" */
/** @import { Stage } from "./stage.js" */
import { add, clamp, scale } from "../core/algebra.js";
import { isTyping } from "./dom.js";

/**
 * Something that may take over a drag, in which case `grab` returns how it continues.
 * @typedef {object} Tool
 * @property {(x: number, y: number, event: PointerEvent) => Drag | null} grab
 * @property {(context: CanvasRenderingContext2D) => void} paint
 * @property {(x: number, y: number) => string} hover Returns the cursor.
 * @property {(x: number, y: number) => void} [tap] A click or a tap that `grab` did not take.
 * @property {(isInUse: boolean) => void} [toggle] Called as it is taken up and put down.
 */

/** @typedef {{ move(x: number, y: number): void, end(isCancelled: boolean): void }} Drag */

/** By position on the keyboard: right, down and forward, then turns across and down. @type {Record<string, number[]>} */
const KEYS = {
  KeyD: [1, 0, 0, 0, 0],
  KeyA: [-1, 0, 0, 0, 0],
  KeyQ: [0, 1, 0, 0, 0],
  KeyE: [0, -1, 0, 0, 0],
  KeyW: [0, 0, 1, 0, 0],
  KeyS: [0, 0, -1, 0, 0],
  ArrowRight: [0, 0, 0, 1, 0],
  ArrowLeft: [0, 0, 0, -1, 0],
  ArrowDown: [0, 0, 0, 0, 1],
  ArrowUp: [0, 0, 0, 0, -1],
};
const ORBIT_RADIANS_PER_PIXEL = 0.005;
const DOUBLE_TAP = { milliseconds: 400, pixels: 24 };
const TAP_PIXELS = 6;

export class Controls {
  isFlying = false;
  /** @type {Tool | null} */
  tool = null;
  /** @type {Drag | null} */
  #drag = null;
  /** @type {Map<number, number[]>} */
  #pointers = new Map();
  /** @type {Set<string>} */
  #held = new Set();
  #isFast = false;
  #lastTap = { time: -Infinity, x: 0, y: 0 };
  /** Where a press began, until it turns into a drag. @type {number[] | null} */
  #pressedAt = null;

  /** @param {Stage} stage @param {Navigation} navigation */
  constructor(stage, navigation) {
    this.stage = stage;
    this.rig = stage.rig;
    this.navigation = navigation;
    const { canvas } = stage;
    canvas.addEventListener("pointerdown", (event) => this.#press(event));
    canvas.addEventListener("pointermove", (event) => this.#move(event));
    canvas.addEventListener("pointerup", (event) => this.#release(event));
    canvas.addEventListener("pointercancel", (event) => this.#release(event));
    canvas.addEventListener("dblclick", ({ clientX, clientY, timeStamp }) => {
      if (!this.tool && timeStamp - this.#lastTap.time > 2 * DOUBLE_TAP.milliseconds)
        navigation.focusAt(clientX, clientY);
    });
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    addEventListener("keydown", (event) => this.#key(event));
    addEventListener("keyup", (event) => this.#key(event));
    addEventListener("blur", () => this.#held.clear());
    stage.addEventListener("tick", () => this.#followKeys());
  }

  /** @param {Tool | null} tool */
  use(tool) {
    this.tool?.toggle?.(false);
    this.tool = tool;
    tool?.toggle?.(true);
    this.stage.canvas.style.cursor = "";
    this.stage.changed();
  }

  /** @param {PointerEvent} event */
  #press(event) {
    const { pointerId, clientX: x, clientY: y } = event;
    this.stage.canvas.setPointerCapture(pointerId);
    this.#pointers.set(pointerId, [x, y]);
    this.#drag?.end(true);
    const isAlone = this.#pointers.size === 1;
    this.#drag =
      (isAlone && event.button === 0 && !event.altKey && this.tool?.grab(x, y, event)) || null;
    this.#pressedAt = isAlone && event.button === 0 && !this.#drag ? [x, y] : null;
    if (event.pointerType !== "touch" || !isAlone || this.tool) return;
    const last = this.#lastTap;
    this.#lastTap = { time: event.timeStamp, x, y };
    const isNear = Math.hypot(x - last.x, y - last.y) < DOUBLE_TAP.pixels;
    if (isNear && event.timeStamp - last.time < DOUBLE_TAP.milliseconds)
      this.navigation.focusAt(x, y);
  }

  /** @param {PointerEvent} event */
  #move({ pointerId, clientX: x, clientY: y, buttons, shiftKey }) {
    const last = this.#pointers.get(pointerId);
    if (!last) {
      this.stage.canvas.style.cursor = this.tool?.hover(x, y) ?? "";
      return;
    }
    const start = this.#pressedAt;
    if (start && this.tool?.tap && Math.hypot(x - start[0], y - start[1]) < TAP_PIXELS) return;
    this.#pressedAt = null;
    this.#pointers.set(pointerId, [x, y]);
    const [dx, dy] = [x - last[0], y - last[1]];
    const other = [...this.#pointers].find(([id]) => id !== pointerId)?.[1];
    if (this.#drag) this.#drag.move(x, y);
    else if (other) {
      const [before, after] = [last, [x, y]].map(
        ([px, py]) => Math.hypot(px - other[0], py - other[1]) || 1,
      );
      this.#approach(Math.log(after / before));
      this.#pan(dx / 2, dy / 2);
    } else if (buttons & 6 || shiftKey) this.#pan(dx, dy);
    else {
      const rate = this.isFlying ? 1 / this.stage.view.fx : ORBIT_RADIANS_PER_PIXEL;
      this.rig.turn(dx * rate, dy * rate, this.isFlying);
    }
  }

  /** @param {PointerEvent} event */
  #release({ pointerId, type }) {
    this.#pointers.delete(pointerId);
    this.#drag?.end(type === "pointercancel");
    if (this.#pressedAt && type === "pointerup")
      this.tool?.tap?.(this.#pressedAt[0], this.#pressedAt[1]);
    this.#drag = this.#pressedAt = null;
  }

  /** @param {WheelEvent} event */
  #wheel(event) {
    event.preventDefault();
    // Lines count for more than pixels, and a pinch on a trackpad arrives with Ctrl.
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 6 : 1);
    this.#approach(clamp(-0.0015 * pixels, -0.5, 0.5));
  }

  /** @param {number} amount */
  #approach(amount) {
    if (this.isFlying) this.rig.move([0, 0, amount * this.rig.goal.distance]);
    else this.rig.zoom(Math.exp(-amount));
  }

  /** What lies at the target follows the pointer. @param {number} dx @param {number} dy */
  #pan(dx, dy) {
    this.rig.move(scale([dx, dy, 0], -this.rig.goal.distance / this.stage.view.fx));
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    this.#isFast = event.shiftKey;
    if (event.type === "keyup" || event.ctrlKey || event.metaKey) this.#held.delete(event.code);
    else if (event.code in KEYS && !isTyping(event)) {
      event.preventDefault();
      this.#held.add(event.code);
      this.stage.invalidate();
    }
  }

  #followKeys() {
    if (!this.#held.size) return;
    const total = [...this.#held].map((code) => KEYS[code]).reduce((a, b) => add(a, b));
    const [x, y, z, across, down] = scale(
      total,
      Math.min(this.stage.seconds, 0.25) * (this.#isFast ? 4 : 1),
    );
    const sign = this.isFlying ? 1 : -1;
    if (across || down) this.rig.turn(sign * across, sign * down, this.isFlying);
    this.rig.move(scale([x, y, z], 0.6 * this.rig.goal.distance));
  }
}
