/** @import { StoredLayer } from "../core/layer.js" */
/** @import { View } from "../core/view.js" */
import { multiply } from "../core/algebra.js";
import { centresOf, GEOMETRY_WORDS } from "../core/packed.js";
import { ask } from "../loading/client.js";
import { spawnWorker } from "../loading/spawn.js";

/** @typedef {{ layer: StoredLayer, id: number, firstSlot: number }} Placed */

/** Keeps an order for the latest view that a worker has had time for. */
export class BackgroundSort {
  #worker = spawnWorker();
  /** The layers whose centres the worker holds. @type {number[]} */
  #sent = [];
  /** @type {Promise<void> | null} */
  #running = null;
  #sorted = { models: "", slots: "", depths: "" };
  /** The layers that the last order received is of. @type {Placed[]} */
  placed = [];
  /** And those of the order that is being found. @type {Placed[]} */
  next = [];

  /** @param {(order: Uint32Array) => void} receive */
  constructor(receive) {
    this.receive = receive;
  }

  /** Resolves once the last order received fits these layers and, if `exact`, this view.
   * Unless `exact`, the parts of a streamed scene may be earlier ones.
   * @param {Placed[]} placed @param {View} view @param {boolean} exact */
  async update(placed, view, exact) {
    const layers = placed.map(({ layer, id, firstSlot }) => {
      const toCamera = multiply(view.worldToCamera, layer.matrix);
      const [depth, time] = [
        [2, 6, 10, 14].map((k) => toCamera[k]),
        layer.packed.motion ? layer.time : 0,
      ];
      return { id, firstSlot, count: layer.count, depth, time };
    });
    const wanted = {
      models: placed.flatMap(({ layer, id }) => (layer.isPart ? [] : [id, layer.count])).join(),
      slots: layers.map(({ id, count }) => [id, count]).join(),
      depths: layers.map(({ depth, time }) => [depth, time]).join(),
    };
    const mustWait = exact || !this.placed.length || wanted.models !== this.#sorted.models;
    if (mustWait) await this.#running;
    if (
      this.#running ||
      (wanted.slots === this.#sorted.slots && wanted.depths === this.#sorted.depths)
    )
      return;
    const input = layers.map((entry, index) =>
      this.#sent.includes(entry.id)
        ? entry
        : {
            ...entry,
            centres: denseCentres(placed[index].layer),
            motion: placed[index].layer.packed.motion?.rows,
          },
    );
    this.#sent = layers.map(({ id }) => id);
    this.next = placed;
    this.#running = ask(this.#worker, "sort", { layers: input }).then(({ order }) => {
      this.#sorted = wanted;
      this.placed = placed;
      this.#running = null;
      this.receive(order);
    });
    if (mustWait) await this.#running;
  }

  /** Lets go of the layers, when none is drawn. */
  async forget() {
    await this.#running;
    this.#sorted = { models: "", slots: "", depths: "" };
    [this.placed, this.next] = [[], []];
  }
}

/** @param {StoredLayer} layer */
function denseCentres({ packed }) {
  const floats = centresOf(packed);
  const centres = new Float32Array(3 * packed.count);
  for (let row = 0; row < packed.count; row++)
    for (let axis = 0; axis < 3; axis++)
      centres[3 * row + axis] = floats[row * GEOMETRY_WORDS + axis];
  return centres;
}
