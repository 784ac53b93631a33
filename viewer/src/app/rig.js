/** @import { Vector } from "../core/algebra.js" */
/** @import { View } from "../core/view.js" */
import {
  add,
  clamp,
  cross,
  dot,
  fromAxes,
  invert,
  length,
  normalize,
  scale,
  subtract,
} from "../core/algebra.js";
import { frontOf } from "../core/vantage.js";

/**
 * A view as the manifest and the URL hold it. Angles are in degrees.
 * @typedef {object} Viewpoint
 * @property {Vector} up
 * @property {Vector} position
 * @property {Vector} target
 * @property {number} fieldOfView Across the shorter side.
 * @property {number} [roll]
 * @property {Shot[]} [route] Where a clip's one camera was, evenly in time. The view rides with it.
 */

/** @typedef {{ position: Vector, target: Vector }} Shot */
/** @typedef {{ target: Vector, distance: number, yaw: number, pitch: number, roll: number, fieldOfView: number }} Pose */

export const DEGREE = Math.PI / 180;
const EASING_SECONDS = 0.07;
const STEEPEST = 90 * DEGREE;

/** The camera. Input changes `goal`, and `pose` eases after it. */
export class Rig {
  up = [0, 0, 1];
  /** @type {Pose} */
  goal = { target: [0, 0, 0], distance: 3, yaw: 0, pitch: 0.4, roll: 0, fieldOfView: 45 };
  pose = { ...this.goal };
  isMoving = false;
  /** The distance at which the scene was first framed. */
  sceneSize = 3;
  /** Whether easing keeps the eye on a straight path, not the target. */
  #aboutEye = false;

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
  }

  /** @returns {Required<Omit<Viewpoint, "route">>} */
  get viewpoint() {
    const { target, roll, fieldOfView } = this.goal;
    return {
      up: this.up,
      position: this.axes(this.goal).eye,
      target,
      fieldOfView,
      roll: roll / DEGREE,
    };
  }

  /** @param {Viewpoint} viewpoint @param {Vector} [right] Sets the roll. */
  goTo({ up, position, target, fieldOfView, roll = 0 }, right = undefined) {
    const isNewUp = length(subtract(normalize(up), this.up)) > 1e-9;
    this.up = normalize(up);
    const goal = { ...this.#orbitOf({ position, target }), roll: 0, fieldOfView };
    const level = this.axes(goal);
    goal.roll = right ? Math.atan2(dot(right, level.down), dot(right, level.right)) : roll * DEGREE;
    goal.yaw += 2 * Math.PI * Math.round((this.pose.yaw - goal.yaw) / (2 * Math.PI));
    this.change(goal);
    if (isNewUp) this.arrive();
  }

  /** Moves at once as from one shot to another, and stays as far aside as it was.
   * @param {Shot} from @param {Shot} to */
  carry(from, to) {
    const [before, after] = [this.#orbitOf(from), this.#orbitOf(to)];
    for (const pose of [this.goal, this.pose]) {
      pose.target = add(pose.target, subtract(after.target, before.target));
      pose.distance *= after.distance / before.distance;
      pose.yaw += after.yaw - before.yaw;
      pose.pitch = clamp(pose.pitch + after.pitch - before.pitch, -STEEPEST, STEEPEST);
    }
  }

  /** @param {Shot} shot */
  #orbitOf({ position, target }) {
    const [offset, front] = [subtract(position, target), frontOf(this.up)];
    const [x, y] = [dot(offset, front), dot(offset, cross(this.up, front))];
    const pitch = Math.atan2(dot(offset, this.up), Math.hypot(x, y));
    return { target, distance: length(offset), yaw: Math.atan2(y, x), pitch };
  }

  /** Ends the easing. */
  arrive() {
    this.pose = { ...this.goal };
  }

  /** @param {Partial<Pose>} changes */
  change(changes, aboutEye = false) {
    Object.assign(this.goal, changes);
    this.#aboutEye = aboutEye;
    this.isMoving = true;
    this.onChange();
  }

  /** Turns about the target, or about the eye, and levels the horizon.
   * @param {number} across @param {number} down In radians. @param {boolean} aboutEye */
  turn(across, down, aboutEye) {
    const { goal } = this;
    const { eye } = this.axes(goal);
    // Looking straight down, roll is yaw under another name.
    if (Math.abs(goal.pitch) > 75 * DEGREE) goal.yaw -= Math.sign(goal.pitch) * goal.roll;
    Object.assign(goal, {
      yaw: goal.yaw - across,
      pitch: clamp(goal.pitch + down, -STEEPEST, STEEPEST),
      roll: 0,
    });
    this.change(
      aboutEye ? { target: add(eye, this.axes(goal).forward, goal.distance) } : {},
      aboutEye,
    );
  }

  /** @param {Vector} offset Right, down and forward. */
  move([x, y, z]) {
    const { right, down, forward } = this.axes(this.goal);
    this.change(
      { target: add(add(add(this.goal.target, right, x), down, y), forward, z) },
      this.#aboutEye,
    );
  }

  /** @param {number} factor */
  zoom(factor) {
    this.change({
      distance: clamp(this.goal.distance * factor, 1e-5 * this.sceneSize, 1e4 * this.sceneSize),
    });
  }

  /** @param {number} seconds */
  advance(seconds) {
    if (!this.isMoving) return;
    const { pose, goal } = this;
    const share = 1 - Math.exp(-seconds / EASING_SECONDS);
    const pivotOf = (/** @type {Pose} */ which) =>
      this.#aboutEye ? this.axes(which).eye : which.target;
    const [pivot, offset] = [pivotOf(pose), subtract(pivotOf(goal), pivotOf(pose))];
    let left = length(offset) / goal.distance;
    for (const key of /** @type {const} */ (["distance", "yaw", "pitch", "roll", "fieldOfView"])) {
      left +=
        Math.abs(goal[key] - pose[key]) /
        (key === "distance" || key === "fieldOfView" ? goal[key] : 1);
      pose[key] += share * (goal[key] - pose[key]);
    }
    pose.target = add(
      add(pivot, offset, share),
      this.axes(pose).forward,
      this.#aboutEye ? pose.distance : 0,
    );
    this.isMoving = left * (1 - share) > 3e-4;
    if (!this.isMoving) this.arrive();
  }

  /** @param {Pose} pose */
  axes({ target, distance, yaw, pitch, roll }) {
    const front = frontOf(this.up);
    const level = add(scale(front, Math.cos(yaw)), cross(this.up, front), Math.sin(yaw));
    const forward = add(scale(level, -Math.cos(pitch)), this.up, -Math.sin(pitch));
    const across = cross(this.up, level);
    const right = add(scale(across, Math.cos(roll)), cross(forward, across), Math.sin(roll));
    return { right, down: cross(forward, right), forward, eye: add(target, forward, -distance) };
  }

  /** @param {number} width @param {number} height @returns {View} */
  view(width, height) {
    const { right, down, forward, eye } = this.axes(this.pose);
    const focal = Math.min(width, height) / 2 / Math.tan((this.pose.fieldOfView * DEGREE) / 2);
    const near = 0.01 * Math.min(this.pose.distance, this.sceneSize);
    const worldToCamera = invert(fromAxes(right, down, forward, eye));
    return {
      worldToCamera,
      fx: focal,
      fy: focal,
      cx: width / 2,
      cy: height / 2,
      width,
      height,
      near,
    };
  }
}
