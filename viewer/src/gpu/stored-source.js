/** @import { StoredLayer, Style } from "../core/layer.js" */
import { MOTION_WORDS, moveShader } from "../core/clip.js";
import { unpackShader } from "../core/footprint.js";
import { colorExpression, halfInGroups } from "../core/harmonics.js";
import { GEOMETRY_WORDS, harmonicGroups } from "../core/packed.js";
import { bindingLimit, bufferWith, createBuffer } from "./device.js";

/** A stored layer on the GPU, in as many parts as the binding limit asks for. */
export class StoredSource {
  #revision = 0;

  /** @param {GPUDevice} device @param {StoredLayer} layer */
  constructor(device, layer) {
    this.device = device;
    this.layer = layer;
    this.rewritten = layer.rewritten;
    const { count, degree, geometry, harmonics, motion } = layer.packed;
    const colorWords = 4 * harmonicGroups(degree);
    const widest = Math.max(motion ? MOTION_WORDS : GEOMETRY_WORDS, colorWords);
    // A multiple of 4, so that each part's states begin on a word.
    const most = 4 * Math.floor(bindingLimit(device) / 16 / widest);
    this.parts = Array.from({ length: Math.ceil(count / most) }, (_, index) => {
      const [start, end] = [index * most, Math.min((index + 1) * most, count)];
      const buffers = [
        bufferWith(device, geometry.subarray(start * GEOMETRY_WORDS, end * GEOMETRY_WORDS)),
        bufferWith(device, harmonics.subarray(start * colorWords, end * colorWords)),
        createBuffer(device, end - start),
      ];
      if (motion)
        buffers.push(
          bufferWith(device, motion.rows.subarray(start * MOTION_WORDS, end * MOTION_WORDS)),
        );
      return { start, end, buffers };
    });
  }

  /** @param {Style} style */
  decoder(style) {
    const stored = this.layer.packed.degree;
    const degree = Math.min(stored, style.shDegree ?? stored);
    const groups = Array.from(
      { length: harmonicGroups(degree) },
      (_, k) => `let group${k} = colors[row * ${harmonicGroups(stored)}u + ${k}u];`,
    );
    const moves = Boolean(this.layer.packed.motion);
    return {
      word: "vec4u",
      moves,
      unpack: `let head = geometry[2u * row];
        let tail = geometry[2u * row + 1u];
        let state = (states[row >> 2u] >> (8u * (row & 3u))) & 255u;
        ${unpackShader(moves ? moveShader((k) => `motion[4u * row + ${k}u]`) : "")}`,
      color: `${groups.join("\n")}
        let color = ${colorExpression(degree, halfInGroups("unpack2x16float"))};`,
    };
  }

  uploadEdits() {
    const { revision, states, rewritten, packed } = this.layer;
    for (const { start, end, buffers } of rewritten === this.rewritten ? [] : this.parts) {
      for (const [index, words] of [packed.geometry, packed.harmonics].entries()) {
        const [width, last] = [words.length / packed.count, Math.min(end, rewritten.rows)];
        const own = words.subarray(start * width, last * width);
        this.device.queue.writeBuffer(buffers[index], 0, own);
      }
    }
    this.rewritten = rewritten;
    if (revision === this.#revision) return;
    this.#revision = revision;
    for (const { start, end, buffers } of this.parts) {
      this.device.queue.writeBuffer(buffers[2], 0, states.subarray(start, 4 * Math.ceil(end / 4)));
    }
  }

  destroy() {
    for (const { buffers } of this.parts) for (const buffer of buffers) buffer.destroy();
  }
}
