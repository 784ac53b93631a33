// three.js draws its scene into a target. Splats are drawn into a second one, against the first's
// depth, and laid over it after tone mapping, because they were trained on display colours.

/** @import { Camera, Object3D, Texture, WebGPURenderer } from "three/webgpu" */
/** @import { Layer } from "../core/layer.js" */
/** @import { View } from "../core/view.js" */
/** @import { Runtime } from "../onnx/runtime.js" */
/** @import * as Api from "./api.js" */
import { renderOutput, texture } from "three/tsl";
import {
  DepthTexture,
  FloatType,
  HalfFloatType,
  RenderPipeline,
  RenderTarget,
  Vector2,
} from "three/webgpu";
import { multiply, scaling } from "../core/algebra.js";
import { InputError } from "../core/errors.js";
import { isStreamed } from "../formats/lod-meta.js";
import { submit } from "../gpu/device.js";
import { Splats } from "../gpu/splats.js";
import { loadLayer } from "../loading/client.js";
import { download, refer } from "../loading/files.js";
import { ImagePass } from "../onnx/image-pass.js";
import { openOnnx } from "../onnx/open.js";
import { Budget } from "../stream/budget.js";
import { openStream, StreamedLayer } from "../stream/layer.js";
import { SplatModel } from "./model.js";

/** @implements {Api.SplatRenderer} */
export class SplatRenderer {
  splatScale = 1;
  shDegree = 3;
  budget = new Budget();
  #finishedAt = 0;
  /** @type {Set<SplatModel>} */
  #models = new Set();
  #solid = new RenderTarget(1, 1, {
    type: HalfFloatType,
    depthTexture: new DepthTexture(1, 1, FloatType),
  });
  #splatted = new RenderTarget(1, 1, { type: HalfFloatType, depthBuffer: false });

  /** @param {WebGPURenderer} renderer */
  constructor(renderer) {
    this.renderer = renderer;
    // three.js has no public way to its device or to a texture's GPUTexture.
    this.backend =
      /** @type {{ device?: GPUDevice, get(of: Texture | null): { texture: GPUTexture } }} */ (
        /** @type {unknown} */ (renderer.backend)
      );
    if (!this.backend?.device) {
      throw new InputError(
        "SplatRenderer",
        "has no WebGPU device",
        "Pass a WebGPURenderer after `await renderer.init()`, in a browser with WebGPU",
      );
    }
    if (renderer.logarithmicDepthBuffer) {
      throw new InputError(
        "SplatRenderer",
        "cannot use a logarithmic depth buffer",
        "Use `reversedDepthBuffer`",
      );
    }
    this.device = this.backend.device;
    this.splats = new Splats(this.device);
    const over = texture(this.#splatted.texture);
    const under = renderOutput(texture(this.#solid.texture));
    this.pipeline = new RenderPipeline(renderer, under.mul(over.a.oneMinus()).add(over));
    this.pipeline.outputColorTransform = false;
  }

  /** @param {string | URL | File} source @param {Api.LoadOptions} options */
  async load(source, { onProgress, onChange, onError, runtime } = {}) {
    const file = refer(source);
    const layer = /\.onnx$/i.test(file.name)
      ? await this.#loadGenerator(file.name, await download(file, onProgress), runtime)
      : isStreamed(file.name)
        ? await openStream(file, this.splats.capacity, onProgress)
        : await loadLayer(file, onProgress);
    if (layer instanceof StreamedLayer) {
      layer.onChange = onChange ?? layer.onChange;
      layer.onError = onError ?? layer.onError;
    }
    const model = new SplatModel(layer, () => this.#models.delete(model));
    this.#models.add(model);
    return model;
  }

  /** @param {Object3D} scene @param {Camera} camera */
  render(scene, camera) {
    const { renderer, splats } = this;
    const output = renderer.getRenderTarget();
    const { width, height } = output ?? renderer.getDrawingBufferSize(new Vector2());
    if (!width || !height) return;
    for (const target of [this.#solid, this.#splatted]) target.setSize(width, height);
    renderer.setRenderTarget(this.#solid);
    renderer.render(scene, camera);
    renderer.setRenderTarget(output);
    renderer.initRenderTarget(this.#splatted);

    const view = viewOf(camera, width, height);
    const models = [...this.#models].map(({ layer }) => Object.assign(layer, { visible: false }));
    scene.traverseVisible(
      (object) =>
        object instanceof SplatModel && object.layers.test(camera.layers) && object.prepare(view),
    );
    const layers = models.flatMap(
      (each) => /** @type {Layer[]} */ (each instanceof StreamedLayer ? each.parts : [each]),
    );
    const [color, depth] = [this.#splatted.texture, this.#solid.depthTexture].map((each) =>
      this.backend.get(each).texture.createView(),
    );
    submit(this.device, (encoder) => {
      splats.prepare(encoder, layers, view, {
        splatScale: this.splatScale,
        shDegree: this.shDegree,
      });
      const pass = encoder.beginRenderPass({
        colorAttachments: [{ view: color, loadOp: "clear", storeOp: "store" }],
        depthStencilAttachment: { view: depth, depthReadOnly: true },
      });
      splats.draw(pass, camera.reversedDepth ? "greater-equal" : "less-equal");
      pass.end();
    });
    this.pipeline.render();
    const streams = models.filter((each) => each instanceof StreamedLayer);
    if (streams.length) this.#stream(streams, view);
  }

  dispose() {
    for (const each of [...this.#models, this.#solid, this.#splatted, this.pipeline])
      each.dispose();
    this.splats.destroy();
  }

  /** A frame's time is the GPU's, since an application may render only now and then.
   * @param {StreamedLayer[]} streams @param {View} view */
  async #stream(streams, view) {
    const started = performance.now();
    this.budget.spend(streams, view);
    await this.device.queue.onSubmittedWorkDone();
    const now = performance.now();
    this.budget.pace(streams, now - Math.max(started, this.#finishedAt));
    this.#finishedAt = now;
  }

  /** @param {string} name @param {Blob} blob @param {object} [runtime] */
  async #loadGenerator(name, blob, runtime) {
    if (!runtime)
      throw new InputError(name, "needs the ONNX runtime", "Pass `onnxruntime-web` as `runtime`");
    const opened = await openOnnx(/** @type {Runtime} */ (runtime), this.device, name, blob);
    if (!(opened instanceof ImagePass)) return opened;
    await opened.destroy();
    throw new InputError(name, "is an image pass, not a generator", "Open it in the viewer");
  }
}

/** @param {Camera & { near?: number, far?: number }} camera @param {number} width @param {number} height @returns {View} */
function viewOf(camera, width, height) {
  const p = camera.projectionMatrix.elements;
  const orthographic = p[15] === 1;
  const [x, y] = orthographic ? [p[12], p[13]] : [-p[8], -p[9]];
  return {
    worldToCamera: multiply(scaling([1, -1, -1]), [...camera.matrixWorldInverse.elements]),
    fx: (p[0] * width) / 2,
    fy: (p[5] * height) / 2,
    cx: ((1 + x) * width) / 2,
    cy: ((1 - y) * height) / 2,
    width,
    height,
    near: camera.near ?? 0.01,
    far: camera.far,
    orthographic,
    depth: [-p[10], p[14]],
  };
}
