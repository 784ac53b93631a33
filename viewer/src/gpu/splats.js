// All of a frame's Gaussians: projected layer by layer, sorted together and drawn in one call.
//
// Each drawn row has a slot, with a key and a record. Records fill as many buffers, called pages,
// as the binding limit asks for. A run is the rows that lie in one part of a layer and one page.

/** @import { Layer, Style } from "../core/layer.js" */
/** @import { View } from "../core/view.js" */
/** @import { Decoder } from "./splat-shaders.js" */
import { tooMany } from "../core/errors.js";
import { quadIndices } from "../core/footprint.js";
import { Uploads } from "../core/frame.js";
import { LAYER_UNIFORM_BYTES, layerUniforms, StoredLayer } from "../core/layer.js";
import { depthOf } from "../core/view.js";
import { bindGroup, bindingLimit, bufferWith, createBuffer, Kernel } from "./device.js";
import { RadixSort } from "./sort.js";
import { drawShader, PROJECT_THREADS, projectShader } from "./splat-shaders.js";
import { StoredSource } from "./stored-source.js";

/**
 * A layer's rows on the GPU. A layer that is not stored brings its own, as `source`.
 * @typedef {object} Source
 * @property {{ start: number, end: number, buffers: GPUBuffer[] }[]} parts
 * @property {(style: Style) => Decoder} decoder
 */

/** Eight bits would lose the faint splats, and colours above 1. */
export const COLOR_FORMAT = "rgba16float";
export const DEPTH_FORMAT = "depth32float";
const RECORD_BYTES = 32;
const LARGEST_PAGE_SLOTS = 1 << 23;
/** @type {GPUBlendComponent} */
const OVER = { srcFactor: "one", dstFactor: "one-minus-src-alpha" };

export class Splats {
  #slots = 0;
  /** @type {GPUBuffer[]} */
  #pages = [];
  /** One for each run. @type {GPUBuffer[]} */
  #uniforms = [];
  /** @type {Map<string, Kernel>} */
  #kernels = new Map();
  /** @type {Map<string, GPURenderPipeline>} */
  #pipelines = new Map();

  /** @param {GPUDevice} device */
  constructor(device) {
    this.device = device;
    this.sort = new RadixSort(device);
    this.uploads = new Uploads(
      (/** @type {StoredLayer} */ layer) => new StoredSource(device, layer),
    );
    this.indices = bufferWith(device, quadIndices(), GPUBufferUsage.INDEX);
    this.screen = createBuffer(device, 32, GPUBufferUsage.UNIFORM);
    this.pageSlots = Math.min(Math.floor(bindingLimit(device) / RECORD_BYTES), LARGEST_PAGE_SLOTS);
    // Besides the pages, the vertex shader binds the summary and the order.
    this.capacity = this.pageSlots * Math.min(device.limits.maxStorageBuffersPerShaderStage - 2, 8);
  }

  /** Projects and sorts. Submit `encoder` before preparing another frame.
   * @param {GPUCommandEncoder} encoder @param {Layer[]} layers @param {View} view @param {Style} style */
  prepare(encoder, layers, view, style) {
    this.uploads.keepOnly(layers);
    const drawn = layers.filter((layer) => layer.isDrawn);
    this.#reserve(drawn.reduce((sum, layer) => sum + layer.count, 0));
    if (!this.#slots) return;
    const { queue } = this.device;
    const screen = [view.width, view.height, ...depthOf(view), Number(view.orthographic ?? false)];
    queue.writeBuffer(this.screen, 0, new Float32Array(screen));
    const pass = encoder.beginComputePass();
    let [slot, run] = [0, 0];
    for (const layer of drawn) {
      const source = this.#sourceOf(layer);
      const kernel = this.#kernelFor(source.decoder(style));
      const values = layerUniforms(layer, view, style);
      for (const { start, end, buffers } of source.parts) {
        for (let row = start; row < Math.min(end, layer.count); run++) {
          const record = slot % this.pageSlots;
          const count = Math.min(Math.min(end, layer.count) - row, this.pageSlots - record);
          this.#uniforms[run] ??= createBuffer(
            this.device,
            LAYER_UNIFORM_BYTES + 16,
            GPUBufferUsage.UNIFORM,
          );
          const [uniforms, page] = [
            this.#uniforms[run],
            this.#pages[Math.floor(slot / this.pageSlots)],
          ];
          queue.writeBuffer(uniforms, 0, values);
          queue.writeBuffer(
            uniforms,
            LAYER_UNIFORM_BYTES,
            new Uint32Array([row - start, slot, record, count]),
          );
          kernel.run(
            pass,
            [uniforms, ...buffers, this.sort.keys, page],
            Math.ceil(count / PROJECT_THREADS),
          );
          row += count;
          slot += count;
        }
      }
    }
    this.sort.encode(pass, slot);
    pass.end();
  }

  /** Blends premultiplied splats over the pass's COLOR_FORMAT target.
   * @param {GPURenderPassEncoder} pass
   * @param {GPUCompareFunction} [nearer] The test against the pass's depth, if it has any. */
  draw(pass, nearer) {
    if (!this.#slots) return;
    const pipeline = this.#pipelineFor(nearer);
    const { summary, order } = this.sort;
    pass.setPipeline(pipeline);
    pass.setBindGroup(
      0,
      bindGroup(this.device, pipeline, [this.screen, summary, order, ...this.#pages]),
    );
    pass.setIndexBuffer(this.indices, "uint16");
    pass.drawIndexedIndirect(summary, 0);
  }

  destroy() {
    this.uploads.keepOnly([]);
    this.sort.destroy();
    for (const buffer of [...this.#pages, ...this.#uniforms, this.indices, this.screen])
      buffer.destroy();
  }

  /** @param {number} slots */
  #reserve(slots) {
    if (slots > this.capacity) throw tooMany("The scene", slots, this.capacity);
    this.#slots = slots;
    if (slots <= this.sort.capacity) return;
    // A count that has grown once, as a streamed scene's does, will grow again.
    const room = Math.min(Math.ceil((this.sort.capacity ? 1.25 : 1) * slots), this.capacity);
    this.sort.resize(room);
    for (const page of this.#pages) page.destroy();
    this.#pages = Array.from({ length: Math.ceil(room / this.pageSlots) }, (_, page) =>
      createBuffer(
        this.device,
        RECORD_BYTES * Math.min(this.pageSlots, room - page * this.pageSlots),
      ),
    );
  }

  /** @param {Layer} layer @returns {Source} */
  #sourceOf(layer) {
    if (!(layer instanceof StoredLayer))
      return /** @type {Layer & { source: Source }} */ (layer).source;
    const source = this.uploads.of(layer);
    source.uploadEdits();
    return source;
  }

  /** @param {Decoder} decoder */
  #kernelFor(decoder) {
    const key = decoder.unpack + decoder.color;
    const kernel = this.#kernels.get(key) ?? new Kernel(this.device, projectShader(decoder));
    this.#kernels.set(key, kernel);
    return kernel;
  }

  /** @param {GPUCompareFunction} [nearer] */
  #pipelineFor(nearer) {
    const key = `${this.#pages.length} ${nearer}`;
    const known = this.#pipelines.get(key);
    if (known) return known;
    const module = this.device.createShaderModule({
      code: drawShader(this.#pages.length, this.pageSlots),
    });
    const pipeline = this.device.createRenderPipeline({
      layout: "auto",
      vertex: { module },
      fragment: {
        module,
        targets: [{ format: COLOR_FORMAT, blend: { color: OVER, alpha: OVER } }],
      },
      depthStencil: nearer && {
        format: DEPTH_FORMAT,
        depthCompare: nearer,
        depthWriteEnabled: false,
      },
    });
    this.#pipelines.set(key, pipeline);
    return pipeline;
  }
}
