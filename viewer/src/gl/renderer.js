// The fall-back for browsers without WebGPU. It projects into textures with a fragment shader, and
// draws in the order that a worker last found, which may be a few frames old.

/** @import { Frame, Renderer } from "../core/frame.js" */
/** @import { Style } from "../core/layer.js" */
/** @import { View } from "../core/view.js" */
/** @import { Placed } from "./background-sort.js" */
import { gpuFailed } from "../core/errors.js";
import { QUADS_PER_INSTANCE, quadIndices } from "../core/footprint.js";
import { Uploads } from "../core/frame.js";
import { layerUniforms, StoredLayer } from "../core/layer.js";
import { harmonicGroups } from "../core/packed.js";
import { BackgroundSort } from "./background-sort.js";
import { Program, Table, Target } from "./objects.js";
import { FILL_VIEWPORT, PRESENT, projectShader, SPLAT_CORNER, SPLAT_PIXEL } from "./shaders.js";

/** Each layer's records begin on a new line. */
const LINE_SLOTS = 2048;

/** @implements {Renderer} */
export class GlRenderer {
  name = /** @type {const} */ ("WebGL2");
  onStale = () => {};
  /** @type {Renderer["onFailure"]} */
  onFailure = reportError;
  /** @type {Map<string, Program>} */
  #projections = new Map();
  /** @type {Table | undefined} */
  #order;

  /** @param {WebGL2RenderingContext} gl */
  constructor(gl) {
    this.gl = gl;
    const side = gl.getParameter(gl.MAX_TEXTURE_SIZE);
    this.largestSide = side;
    this.capacity = Math.floor(side * Math.min(LINE_SLOTS, side / harmonicGroups(3)));
    const hasHalves =
      gl.getExtension("EXT_color_buffer_float") || gl.getExtension("EXT_color_buffer_half_float");
    this.picture = new Target(gl, [hasHalves ? gl.RGBA16F : gl.RGBA8]);
    this.records = new Target(gl, [gl.RGBA32UI, gl.RGBA32UI]);
    this.splats = new Program(gl, SPLAT_CORNER, SPLAT_PIXEL);
    this.presenter = new Program(gl, FILL_VIEWPORT, PRESENT);
    this.uploads = new Uploads((/** @type {StoredLayer} */ layer) => new GlLayer(gl, layer));
    this.sort = new BackgroundSort((order) => {
      if (this.#order?.length === order.length) this.#order.write(order);
      else {
        this.#order?.destroy();
        this.#order = new Table(gl, 1, order);
      }
      this.onStale();
    });
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, quadIndices(), gl.STATIC_DRAW);
    gl.bindBufferBase(gl.UNIFORM_BUFFER, 0, gl.createBuffer());
    gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
    gl.canvas.addEventListener("webglcontextlost", () =>
      this.onFailure(gpuFailed("its context was lost")),
    );
  }

  /** @param {Frame} frame */
  async draw({ view, layers, background, style = {}, exact = false }) {
    const { gl } = this;
    const { width, height } = view;
    /** @type {Placed[]} */
    const placed = [];
    let lines = 0;
    for (const layer of layers) {
      if (!(layer instanceof StoredLayer && layer.isDrawn)) continue;
      placed.push({ layer, id: this.uploads.of(layer).update().id, firstSlot: lines * LINE_SLOTS });
      lines += Math.ceil(layer.count / LINE_SLOTS);
    }
    const { sort } = this;
    if (lines) {
      await sort.update(placed, view, exact);
      const [last] = sort.placed.slice(-1);
      this.records.bind(LINE_SLOTS, Math.ceil((last.firstSlot + last.layer.count) / LINE_SLOTS));
      for (const entry of sort.placed) this.#project(entry, view, style);
    } else await sort.forget();
    this.uploads.keepOnly([...layers, ...[...sort.placed, ...sort.next].map(({ layer }) => layer)]);

    this.picture.bind(width, height);
    gl.clearBufferfv(gl.COLOR, 0, [...background, 1]);
    if (lines && this.#order) {
      const [order, [places, looks]] = [this.#order, this.records.textures];
      this.splats.use({ order, places, looks }, { screen: [width, height, order.length] });
      gl.enable(gl.BLEND);
      const instances = Math.ceil(order.length / QUADS_PER_INSTANCE);
      gl.drawElementsInstanced(
        gl.TRIANGLES,
        6 * QUADS_PER_INSTANCE,
        gl.UNSIGNED_SHORT,
        0,
        instances,
      );
      gl.disable(gl.BLEND);
    }

    if (gl.canvas.width !== width) gl.canvas.width = width;
    if (gl.canvas.height !== height) gl.canvas.height = height;
    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    this.presenter.use({ picture: this.picture.textures[0] });
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }

  async finished() {
    const { gl } = this;
    const fence = gl.fenceSync(gl.SYNC_GPU_COMMANDS_COMPLETE, 0);
    gl.flush();
    while (fence && gl.getSyncParameter(fence, gl.SYNC_STATUS) === gl.UNSIGNALED) {
      await new Promise((resolve) => setTimeout(resolve, 1));
    }
    gl.deleteSync(fence);
  }

  /** @param {Placed} placed @param {View} view @param {Style} style */
  #project({ layer, firstSlot }, view, style) {
    const { gl } = this;
    const stored = layer.packed.degree;
    const degree = Math.min(stored, style.shDegree ?? stored);
    const moves = Boolean(layer.packed.motion);
    const key = `${stored} ${degree} ${moves}`;
    const program =
      this.#projections.get(key) ??
      new Program(gl, FILL_VIEWPORT, projectShader(stored, degree, moves));
    this.#projections.set(key, program);
    const line = firstSlot / LINE_SLOTS;
    program.use(this.uploads.of(layer).tables, { run: [line, LINE_SLOTS, layer.count] });
    gl.bufferData(gl.UNIFORM_BUFFER, layerUniforms(layer, view, style), gl.DYNAMIC_DRAW);
    gl.viewport(0, line, LINE_SLOTS, Math.ceil(layer.count / LINE_SLOTS));
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }
}

class GlLayer {
  static #made = 0;
  id = GlLayer.#made++;

  /** @param {WebGL2RenderingContext} gl @param {StoredLayer} layer */
  constructor(gl, layer) {
    this.layer = layer;
    this.revision = layer.revision;
    this.rewritten = layer.rewritten;
    this.tables = {
      geometry: new Table(gl, 4, layer.packed.geometry),
      colors: new Table(gl, 4, layer.packed.harmonics),
      states: new Table(gl, 1, new Uint32Array(layer.states.buffer)),
      ...(layer.packed.motion && { motion: new Table(gl, 4, layer.packed.motion.rows) }),
    };
  }

  update() {
    const { revision, states, rewritten, packed } = this.layer;
    if (revision !== this.revision) this.tables.states.write(new Uint32Array(states.buffer));
    if (rewritten !== this.rewritten) {
      const first = (/** @type {Uint32Array} */ words) =>
        words.subarray(0, (words.length / packed.count) * rewritten.rows);
      this.tables.geometry.write(first(packed.geometry));
      this.tables.colors.write(first(packed.harmonics));
      // Under a new id, the sorter is sent the centres again.
      this.id = GlLayer.#made++;
    }
    return Object.assign(this, { revision, rewritten });
  }

  destroy() {
    for (const table of Object.values(this.tables)) table.destroy();
  }
}
