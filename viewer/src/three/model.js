/** @import { StreamedLayer } from "../stream/layer.js" */
/** @import { View } from "../core/view.js" */
/** @import * as Api from "./api.js" */
import { Object3D, Vector3 } from "three/webgpu";
import { sampleOf } from "../core/framing.js";
import { StoredLayer } from "../core/layer.js";
import { inWorker } from "../loading/client.js";
import { GeneratedLayer } from "../onnx/generator.js";

/** @implements {Api.SplatModel} */
export class SplatModel extends Object3D {
  opacity = 1;
  time = 0;
  keep = 1;
  #isGenerating = false;

  /** @param {StoredLayer | StreamedLayer | GeneratedLayer} layer @param {() => void} release */
  constructor(layer, release) {
    super();
    this.name = layer.name;
    this.layer = layer;
    this.release = release;
    this.offset = new Vector3().fromArray(layer.packed.offset);
  }

  get gaussians() {
    return "fullCount" in this.layer ? this.layer.fullCount : this.layer.count;
  }

  get drawn() {
    return this.layer.count;
  }

  get isLoading() {
    return "isLoading" in this.layer && this.layer.isLoading;
  }

  async standUpright() {
    const { centre, radius, up } = await inWorker("frame", sampleOf(this.layer.packed));
    this.quaternion.setFromUnitVectors(new Vector3().fromArray(up), this.up);
    this.position.fromArray(centre).multiply(this.scale).applyQuaternion(this.quaternion).negate();
    return radius * this.scale.x;
  }

  /** Brings the layer up to date. A generator's frame shows once it is ready. @param {View} view */
  prepare(view) {
    const { layer } = this;
    Object.assign(layer, {
      visible: true,
      opacity: this.opacity,
      matrix: [...this.matrixWorld.elements],
    });
    if (layer instanceof StoredLayer) {
      layer.time = this.time;
      layer.keep(this.keep);
    }
    if (!(layer instanceof GeneratedLayer) || this.#isGenerating) return;
    this.#isGenerating = true;
    // After a failure it stays at its last frame, and the error is told once.
    layer.update(view, this.time).then(() => {
      this.#isGenerating = false;
    }, reportError);
  }

  dispose() {
    this.removeFromParent();
    this.release();
    if ("destroy" in this.layer) this.layer.destroy();
  }
}
