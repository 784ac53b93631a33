// The views that can be jumped to: the start, an item, a point and a training camera.

/** @import { Vector } from "../core/algebra.js" */
/** @import { TrainingCamera } from "./manifest.js" */
/** @import { Shot, Viewpoint } from "./rig.js" */
/** @import { Item } from "./scene.js" */
/** @import { Stage } from "./stage.js" */
import { add, dot, length, normalize, scale, subtract } from "../core/algebra.js";
import { FIELD_OF_VIEW, frontOf } from "../core/vantage.js";
import { pick } from "./picking.js";
import { DEGREE } from "./rig.js";

/** The likeliest first. @type {Record<string, Vector>} */
export const AXES = {
  "-y": [0, -1, 0],
  "+y": [0, 1, 0],
  "+z": [0, 0, 1],
  "-z": [0, 0, -1],
  "+x": [1, 0, 0],
  "-x": [-1, 0, 0],
};

/** @type {(a: Vector, b: Vector) => boolean} */
export const isSameWay = (a, b) => dot(normalize(a), normalize(b)) > Math.cos(0.1 * DEGREE);

export class Navigation {
  /** The training camera that was last jumped to. */
  cameraIndex = -1;
  /** The rig's goal as that jump left it. */
  #jumpedTo = "";
  /** The clip's time that the rig has been carried to. */
  #carriedTo = 0;

  /** @param {Stage} stage @param {TrainingCamera[]} cameras */
  constructor(stage, cameras) {
    this.stage = stage;
    this.rig = stage.rig;
    this.cameras = cameras;
    /** The start view before any turn. @type {Viewpoint} */
    this.unturned = stage.rig.viewpoint;
    /** @type {Viewpoint} */
    this.home = this.unturned;
    stage.addEventListener("time", () => this.#ride());
  }

  /** One camera's clip is right only near where that was at the time. */
  #ride() {
    const [{ route }, { time }] = [this.home, this.stage.clock];
    if (route && time !== this.#carriedTo)
      this.rig.carry(shotAt(route, this.#carriedTo), shotAt(route, time));
    this.#carriedTo = time;
  }

  /** @param {Viewpoint} viewpoint */
  setHome(viewpoint) {
    this.home = this.unturned = viewpoint;
  }

  /** @param {Viewpoint} viewpoint */
  startAt(viewpoint) {
    this.setHome(viewpoint);
    this.rig.sceneSize = length(subtract(viewpoint.position, viewpoint.target));
    this.rig.goTo(viewpoint);
    this.rig.arrive();
  }

  /** A good view of an item. @param {Item} item @param {Vector} [up] By default the item's own. */
  async viewOf(item, up) {
    const framing = await item.framing();
    const own = {
      up: framing.up,
      position: framing.eye,
      target: framing.centre,
      fieldOfView: FIELD_OF_VIEW / DEGREE,
    };
    return up ? turned(own, up) : own;
  }

  goHome() {
    const { route } = this.home;
    this.rig.goTo({ ...this.home, ...(route && shotAt(route, this.#carriedTo)), up: this.rig.up });
  }

  /** Levelling keeps the view, and a larger turn starts it anew. @param {Vector} direction */
  setUp(direction) {
    const up = normalize(direction);
    const isLevelling = isNear(up, this.rig.up);
    this.home = turned(this.unturned, up);
    const { viewpoint } = this.rig;
    const { position, target } = isLevelling ? viewpoint : this.home;
    this.rig.goTo({ ...viewpoint, position, target, up, roll: 0 });
    this.stage.changed();
  }

  /** Upside down first, then each axis, and back to how it was. */
  turn() {
    const { up } = this.unturned;
    const ways = [up, scale(up, -1), ...Object.values(AXES)].filter(
      (way, index, all) => index === all.findIndex((other) => isSameWay(way, other)),
    );
    this.setUp(ways[(ways.findIndex((way) => isSameWay(way, this.rig.up)) + 1) % ways.length]);
  }

  /** Turns to what shows at a pixel, which becomes the orbit's centre. @param {number} x @param {number} y */
  focusAt(x, y) {
    const { view, scene } = this.stage;
    const target = pick(scene, view, x, y);
    if (target)
      this.rig.goTo({
        ...this.rig.viewpoint,
        position: this.rig.axes(this.rig.pose).eye,
        target,
        roll: 0,
      });
  }

  /** The training camera that was jumped to, until the view leaves it. */
  get lookingThrough() {
    return JSON.stringify(this.rig.goal) === this.#jumpedTo
      ? this.cameras[this.cameraIndex]
      : undefined;
  }

  /** Shows all that the photo does, at its time. @param {number} index Wraps around. */
  jumpTo(index) {
    if (!this.cameras.length) return;
    this.cameraIndex = (index + this.cameras.length) % this.cameras.length;
    const { position, right, forward, halfWidth, halfHeight, time } =
      this.cameras[this.cameraIndex];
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
    this.#jumpedTo = JSON.stringify(this.rig.goal);
    if (time != null) Object.assign(this.stage.clock, { time, isPlaying: false });
    this.#carriedTo = this.stage.clock.time;
    this.stage.changed();
  }

  /** @param {number} step */
  stepCamera(step) {
    this.jumpTo(this.cameraIndex < 0 ? Math.min(step, 0) : this.cameraIndex + step);
  }

  /** To the camera whose view is most like the present one. */
  jumpToNearest() {
    const { eye, forward } = this.rig.axes(this.rig.goal);
    const gaps = this.cameras.map(
      (camera) =>
        length(subtract(camera.position, eye)) / this.rig.goal.distance -
        2 * dot(camera.forward, forward),
    );
    this.jumpTo(gaps.indexOf(gaps.reduce((a, b) => Math.min(a, b))));
  }

  /** Stays where the camera stood, but no longer as that camera. */
  leaveCamera() {
    this.#jumpedTo = "";
    this.stage.changed();
  }
}

/** @param {Shot[]} route @param {number} time @returns {Shot} */
function shotAt(route, time) {
  const place = time * (route.length - 1);
  const [a, b] = [route[Math.floor(place)], route[Math.ceil(place)]];
  const between = (/** @type {keyof Shot} */ key) =>
    add(a[key], subtract(b[key], a[key]), place % 1);
  return { position: between("position"), target: between("target") };
}

/** @type {(a: Vector, b: Vector) => boolean} */
export const isNear = (a, b) => dot(normalize(a), normalize(b)) > Math.cos(40 * DEGREE);

/** As far off and as high above the target, and from the same side where that is still one.
 * @param {Viewpoint} viewpoint @param {Vector} up @returns {Viewpoint} */
function turned(viewpoint, up) {
  if (isNear(viewpoint.up, up)) return { ...viewpoint, up };
  const { position, target } = viewpoint;
  const [offset, top] = [subtract(position, target), normalize(viewpoint.up)];
  const height = dot(offset, top);
  const level = add(offset, top, -height);
  const side = add(level, up, -dot(level, up));
  const front = length(side) > 0.5 * length(level) ? normalize(side) : frontOf(up);
  return {
    ...viewpoint,
    up,
    roll: 0,
    route: undefined,
    position: add(add(target, front, length(level)), up, height),
  };
}
