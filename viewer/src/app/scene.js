// What is open: models, generators, meshes and image passes, and where each stands.

/** @import { Matrix, Vector } from "../core/algebra.js" */
/** @import { Renderer } from "../core/frame.js" */
/** @import { FileRef, Progress } from "../loading/files.js" */
/** @import { Mesh } from "../mesh/gltf.js" */
import {
  add,
  column,
  cross,
  fromAxes,
  invert,
  length,
  multiply,
  normalize,
  rotation,
  scale,
  scaling,
  subtract,
  transform,
  translation,
} from "../core/algebra.js";
import { InputError, tooMany } from "../core/errors.js";
import { sampleOf } from "../core/framing.js";
import { Layer, StoredLayer } from "../core/layer.js";
import { eyeFor, frontOf } from "../core/vantage.js";
import { isStreamed } from "../formats/lod-meta.js";
import { inWorker, loadLayer } from "../loading/client.js";
import { download } from "../loading/files.js";
import { GeneratedLayer } from "../onnx/generator.js";
import { ImagePass } from "../onnx/image-pass.js";
import { openOnnx } from "../onnx/open.js";
import { openStream, StreamedLayer } from "../stream/layer.js";
import { DEGREE } from "./rig.js";
import { servedRuntime } from "./served-runtime.js";

/** @typedef {StoredLayer | StreamedLayer | GeneratedLayer | Mesh | ImagePass} Content */

let itemsMade = 0;

export class Item {
  id = itemsMade++;
  /** Degrees about x, y and z, before `orientation`. */
  angles = [0, 0, 0];
  /** The turn that its file came with. */
  orientation = translation([0, 0, 0]);
  size = 1;
  /** More of its file is arriving, and will take its place. */
  isPreview = false;
  /** Lines for a saved copy, each in place of the file's with the same words before the colon.
   * @type {string[]} */
  comments = [];
  /** @type {ReturnType<typeof framingOf> | undefined} */
  #ownFraming;

  /** @param {FileRef} file @param {Content} content */
  constructor(file, content) {
    this.file = file;
    this.content = content;
    /** Null for an image pass, which has no place. */
    this.body = content instanceof ImagePass ? null : content;
    this.position = this.body ? column(this.body.matrix, 3) : [0, 0, 0];
    if (this.body instanceof Layer) this.orientation = this.body.matrix.toSpliced(12, 3, 0, 0, 0);
    this.firstPlacement = this.placement;
  }

  /** The position, the angles and the size. */
  get placement() {
    return [...this.position, ...this.angles, this.size];
  }

  set placement(numbers) {
    [this.position, this.angles, this.size] = [
      numbers.slice(0, 3),
      numbers.slice(3, 6),
      numbers[6],
    ];
    const turns = this.angles.map((angle, axis) => {
      const half = (angle * DEGREE) / 2;
      return rotation([Math.cos(half), ...[0, 1, 2].map((k) => (k === axis ? Math.sin(half) : 0))]);
    });
    const steps = [
      translation(this.position),
      this.orientation,
      ...turns.reverse(),
      scaling(Array(3).fill(this.size)),
    ];
    if (this.body) this.body.matrix = steps.reduce(multiply);
  }

  /** Stands the item upright on a point.
   * @param {Vector} point @param {Vector} up @param {number} radius How large it becomes. */
  async standOn(point, up, radius) {
    const own = await this.#framed();
    /** @type {(top: Vector) => Matrix} */
    const axesOf = (top) => fromAxes(cross(top, frontOf(top)), top, frontOf(top));
    const turn = multiply(axesOf(up), invert(axesOf(own.up)));
    const size = radius / own.radius;
    const angles = anglesOf(multiply(invert(this.orientation), turn));
    this.placement = [...add(point, transform(turn, own.foot), -size), ...angles, size];
  }

  /** Stands it upright where it is. @param {Vector} up */
  async standUp(up) {
    const { centre, radius } = await this.framing();
    await this.standOn(centre, up, radius);
  }

  /** The subject's sphere, its up direction and a good place to see it from, in the world. */
  async framing() {
    const { centre, radius, up, isUpKnown, eye } = await this.#framed();
    const matrix = this.body?.matrix ?? this.orientation;
    return {
      centre: transform(matrix, centre),
      radius: radius * length(column(matrix, 0)),
      up: normalize(transform(matrix, up, 0)),
      isUpKnown,
      eye: transform(matrix, eye),
    };
  }

  #framed() {
    this.#ownFraming ??= framingOf(this.body);
    return this.#ownFraming;
  }
}

/** In its own coordinates. @param {Item["body"]} body */
async function framingOf(body) {
  if (body instanceof Layer) {
    const framing = await inWorker("frame", sampleOf(body.packed));
    return { ...framing, foot: framing.centre };
  }
  const [low, high] = body?.bounds ?? [];
  const sphere = {
    centre: scale(add(low, high), 0.5),
    radius: length(subtract(high, low)) / 2 || 1,
  };
  // glTF has y up, but a mesh that was made from a model may have kept that model's axes.
  const up = [0, 1, 0];
  return {
    ...sphere,
    up,
    isUpKnown: false,
    eye: eyeFor(sphere, up),
    foot: sphere.centre.with(1, low[1]),
  };
}

/** The degrees about x, then y, then z that make a rotation. @param {Matrix} m */
function anglesOf(m) {
  const level = Math.hypot(m[0], m[1]);
  const [x, z] =
    level > 1e-6 ? [Math.atan2(m[6], m[10]), Math.atan2(m[1], m[0])] : [Math.atan2(-m[9], m[5]), 0];
  return scale([x, Math.atan2(-m[2], level), z], 1 / DEGREE);
}

export class Scene {
  /** @type {Item[]} */
  items = [];

  /** @param {Renderer} renderer */
  constructor(renderer) {
    this.renderer = renderer;
  }

  /** What is drawn: a streamed scene counts as its parts. */
  get layers() {
    return this.items
      .flatMap(
        ({ content }) =>
          /** @type {Content[]} */ (content instanceof StreamedLayer ? content.parts : [content]),
      )
      .filter((content) => content instanceof StoredLayer || content instanceof GeneratedLayer);
  }

  /** The models that are held whole, and so can be edited. */
  get stored() {
    return this.items.map(({ content }) => content).filter((each) => each instanceof StoredLayer);
  }

  get streams() {
    return this.items.map(({ content }) => content).filter((each) => each instanceof StreamedLayer);
  }

  get generators() {
    return this.layers.filter((layer) => layer instanceof GeneratedLayer);
  }

  get meshes() {
    return this.items.map(({ content }) => content).filter((content) => "primitives" in content);
  }

  /** The last one that is switched on. */
  get imagePass() {
    const passes = this.items
      .map(({ content }) => content)
      .filter((content) => content instanceof ImagePass);
    return passes.findLast(({ visible }) => visible);
  }

  /** Reads a file into an item that can be added. @param {FileRef} file @param {Progress} progress
   * @param {(item: Item) => Promise<void>} preview Gets what can be shown before all has arrived. */
  async read(file, progress, preview) {
    const early = (/** @type {StoredLayer} */ layer) =>
      preview(Object.assign(this.#itemOf(file, layer), { isPreview: true }));
    return this.#itemOf(file, await this.#contentOf(file, progress, early));
  }

  /** @param {FileRef} file @param {Content} content */
  #itemOf(file, content) {
    const others = this.items.filter((item) => item.file !== file).map((item) => item.content);
    const total = [...others, content].reduce(
      (sum, each) => sum + (each instanceof Layer ? each.count : 0),
      0,
    );
    if (total > this.renderer.capacity) throw tooMany(file.name, total, this.renderer.capacity);
    return new Item(file, content);
  }

  /** @param {FileRef} file @param {Progress} progress
   * @param {(layer: StoredLayer) => Promise<void>} preview @returns {Promise<Content>} */
  async #contentOf(file, progress, preview) {
    if (isStreamed(file.name)) return openStream(file, this.renderer.capacity, progress);
    const kind = file.name.toLowerCase().match(/\.(glb|gltf|onnx)$/)?.[1];
    if (!kind) return loadLayer(file, progress, preview);
    const { device } = this.renderer;
    if (!device) {
      throw new InputError(
        file.name,
        "needs WebGPU, which this browser lacks",
        "Open it in a browser that has WebGPU",
      );
    }
    const blob = await download(file, progress);
    progress("Preparing", 1);
    return kind === "onnx"
      ? openOnnx(await servedRuntime(file.name), device, file.name, blob)
      : inWorker("mesh", { file });
  }
}
