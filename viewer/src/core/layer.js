/** @import { Matrix, Vector } from "./algebra.js" */
/** @import { Packed } from "./packed.js" */
/** @import { View } from "./view.js" */
import { clamp, column, invert, multiply, scaling, translation } from "./algebra.js";
import { Resizer } from "./elastic.js";
import { toCapture } from "./survey.js";

/**
 * @typedef {object} Style
 * @property {number} [splatScale] Multiplies every Gaussian's size.
 * @property {number} [shDegree] Leaves out the harmonics above it.
 * @property {Matrix | null} [crop] From the world to a box that spans -1 to 1.
 * @property {number} [croppedOpacity] Multiplies the opacity outside that box.
 */

/** What a renderer needs of any set of Gaussians, stored or generated. */
export class Layer {
  visible = true;
  opacity = 1;
  antialiased = false;
  /** What a clip is shown at, from 0 to 1. */
  time = 0;
  /** From the model to the world. */
  matrix = translation([0, 0, 0]);

  /** @param {string} name @param {number} count How many rows are drawn, from the first. */
  constructor(name, count) {
    this.name = name;
    this.count = count;
  }

  get isDrawn() {
    return this.visible && this.count > 0;
  }
}

/** A model read from a file. */
export class StoredLayer extends Layer {
  /** Counts the changes to `states`, so that renderers know when to upload them. */
  revision = 0;
  /** Replaced whenever so many of the first rows of `packed` have been rewritten. */
  rewritten = { rows: 0 };
  /** Of a streamed scene. Such layers come and go, and may be drawn a few frames late. */
  isPart = false;

  /** @param {string} name @param {Packed} packed */
  constructor(name, packed) {
    super(name, packed.count);
    this.packed = packed;
    this.antialiased = packed.antialiased;
    this.matrix = toCapture(packed);
    /** A byte a row, padded to whole words. */
    this.states = new Uint8Array(4 * Math.ceil(packed.count / 4));
    this.resizer = packed.levels && new Resizer(packed, packed.levels);
    /** The rows of the whole model, of which `packed` may be the part that has arrived. */
    this.fullCount = packed.levels?.[0]?.upper ?? packed.count;
    if (this.count < this.fullCount) this.#resize(this.count);
  }

  /** Draws this share of an elastic model. Other models stay whole. @param {number} share */
  keep(share) {
    const count = clamp(Math.round(share * this.fullCount), 1, this.packed.count);
    if (count !== this.count) this.#resize(count);
  }

  /** @param {number} count */
  #resize(count) {
    if (!this.resizer) return;
    this.count = count;
    this.rewritten = { rows: this.resizer.adjustTo(count) };
  }
}

export const LAYER_UNIFORM_BYTES = 208;

/**
 * The projection shaders' uniforms for one layer, in the order of LAYER_FIELDS.
 * @param {Layer} layer @param {View} view @param {Style} style
 */
export function layerUniforms(layer, view, style) {
  const toCamera = multiply(view.worldToCamera, layer.matrix);
  const intervals = (layer instanceof StoredLayer && layer.packed.motion?.intervals) || 1;
  return new Float32Array([
    ...toCamera,
    ...(style.crop ? multiply(style.crop, layer.matrix) : scaling([0, 0, 0])),
    ...[...column(invert(toCamera), 3), layer.opacity],
    ...[view.fx, view.fy, view.cx, view.cy],
    ...[view.width, view.height, view.near, Math.min(view.far ?? Infinity, 3e38)],
    ...[style.splatScale ?? 1, style.croppedOpacity ?? 0],
    ...[Number(layer.antialiased), Number(view.orthographic ?? false)],
    ...[layer.time, clamp(Math.floor(layer.time * intervals), 0, intervals - 1), 0, 0],
  ]);
}
