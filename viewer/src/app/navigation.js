// The views that can be jumped to: home, a point, a training camera, and the one in the URL.

/** @import { Vector } from "../core/algebra.js" */
/** @import { TrainingCamera } from "./manifest.js" */
/** @import { Viewpoint } from "./rig.js" */
/** @import { Item } from "./scene.js" */
/** @import { Stage } from "./stage.js" */
import { add, clamp, dot, length, scale, subtract } from "../core/algebra.js";
import { frontOf } from "../core/vantage.js";
import { rayThrough } from "../core/view.js";
import { pick } from "./picking.js";
import { DEGREE } from "./rig.js";

const [FIELD_OF_VIEW, ELEVATION] = [45, 25 * DEGREE];

export class Navigation {
  /** The training camera that was last jumped to. */
  cameraIndex = -1;

  /** @param {Stage} stage @param {TrainingCamera[]} cameras */
  constructor(stage, cameras) {
    this.stage = stage;
    this.rig = stage.rig;
    this.cameras = cameras;
    /** @type {Viewpoint} */
    this.home = stage.rig.viewpoint;
    stage.addEventListener("rest", () => this.#writeUrl());
    addEventListener("hashchange", () => this.follow(location.hash));
  }

  /** @param {Viewpoint} viewpoint */
  startAt(viewpoint) {
    this.home = viewpoint;
    this.rig.sceneSize = length(subtract(viewpoint.position, viewpoint.target));
    this.rig.goTo(viewpoint);
    this.rig.arrive();
  }

  /** A good view of an item. @param {Item} item @param {Vector} [up] By default the item's own. */
  async viewOf(item, up) {
    const framing = await item.framing();
    up ??= framing.up;
    const back = add(scale(frontOf(up), Math.cos(ELEVATION)), up, Math.sin(ELEVATION));
    const position = add(
      framing.centre,
      back,
      framing.radius / Math.sin((FIELD_OF_VIEW * DEGREE) / 2),
    );
    return { up, position, target: framing.centre, fieldOfView: FIELD_OF_VIEW };
  }

  goHome() {
    this.rig.goTo({ ...this.home, up: this.rig.up });
  }

  /** Turns to what shows at a pixel, which becomes the orbit's centre. @param {number} x @param {number} y */
  focusAt(x, y) {
    const { view, scene } = this.stage;
    const target = pick(scene, rayThrough(view, x, y), 1 / view.fx);
    if (target)
      this.rig.goTo({
        ...this.rig.viewpoint,
        position: this.rig.axes(this.rig.pose).eye,
        target,
        roll: 0,
      });
  }

  /** Shows all that the photo does. @param {number} index Wraps around. */
  jumpTo(index) {
    if (!this.cameras.length) return;
    this.cameraIndex = (index + this.cameras.length) % this.cameras.length;
    const { position, right, forward, halfWidth, halfHeight } = this.cameras[this.cameraIndex];
    const { width, height } = this.stage.view;
    const half = Math.min(width, height) * Math.max(halfWidth / width, halfHeight / height);
    const ahead = Math.max(
      dot(subtract(this.home.target, position), forward),
      0.3 * this.rig.sceneSize,
    );
    const fieldOfView = Math.min((2 * Math.atan(half)) / DEGREE, 150);
    this.rig.goTo(
      { up: this.rig.up, position, target: add(position, forward, ahead), fieldOfView },
      right,
    );
    this.stage.changed();
  }

  /** @param {number} step */
  stepCamera(step) {
    this.jumpTo(this.cameraIndex < 0 ? Math.min(step, 0) : this.cameraIndex + step);
  }

  /** @param {string} hash A URL's. One that holds no view is ignored. */
  follow(hash) {
    const numbers = new URLSearchParams(hash.slice(1)).get("view")?.split(",").map(Number);
    if (numbers?.length !== 11 || !numbers.every((number) => Math.abs(number) < 1e30)) return;
    const [position, target, up] = [0, 3, 6].map((start) => numbers.slice(start, start + 3));
    if (!length(up) || !length(subtract(position, target))) return;
    this.rig.goTo({
      position,
      target,
      up,
      fieldOfView: clamp(numbers[9], 1, 150),
      roll: numbers[10],
    });
    this.rig.arrive();
  }

  #writeUrl() {
    if (!this.stage.scene.items.length) return;
    const { position, target, up, fieldOfView, roll } = this.rig.viewpoint;
    const places = clamp(5 - Math.floor(Math.log10(this.rig.goal.distance)), 0, 30);
    /** @type {(numbers: number[], decimals: number) => number[]} */
    const rounded = (numbers, decimals) =>
      numbers.map((number) => Number(number.toFixed(decimals)));
    const numbers = [
      ...rounded([...position, ...target], places),
      ...rounded([...up, fieldOfView, roll], 4),
    ];
    history.replaceState(null, "", `#view=${numbers.join().replaceAll("+", "")}`);
  }
}
