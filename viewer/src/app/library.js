// Opening files and saving cleaned models.

/** @import { FileRef } from "../loading/files.js" */
/** @import { Edits } from "./edits.js" */
/** @import { Navigation } from "./navigation.js" */
/** @import { Item } from "./scene.js" */
/** @import { Stage } from "./stage.js" */
import { StoredLayer } from "../core/layer.js";
import { DELETED } from "../core/packed.js";
import { inWorker } from "../loading/client.js";
import { control, saveAs } from "./dom.js";
import { withProgress } from "./notices.js";

const COMPANION = /\.(webp|png|jpe?g|bin)$/i;

export class Library {
  /** Whether the view and the background were given, and need not come from the first item. */
  given = { view: false, background: false };
  /** How many rows were deleted when each layer was last saved. @type {WeakMap<StoredLayer, number>} */
  #saved = new WeakMap();

  /** @param {Stage} stage @param {Navigation} navigation @param {Edits} edits */
  constructor(stage, navigation, edits) {
    this.stage = stage;
    this.navigation = navigation;
    this.edits = edits;
    addEventListener("beforeunload", (event) => {
      if (stage.scene.stored.some((layer) => this.isUnsaved(layer))) event.preventDefault();
    });
  }

  /** @param {FileRef[]} files */
  async open(files) {
    for (const file of files) {
      /** @type {Item | undefined} */
      let shown;
      const show = async (/** @type {Item} */ item) => {
        if (shown) this.#replace(shown, item);
        else await this.#add(item);
        shown = item;
        this.stage.changed();
      };
      await withProgress(file.name, async (progress) =>
        show(await this.stage.scene.read(file, progress, show)),
      );
    }
  }

  /** @param {Item} item */
  async #add(item) {
    const { stage, navigation, given } = this;
    if (item.body && !stage.scene.items.some(({ body }) => body)) {
      if (!given.view) navigation.startAt(await navigation.viewOf(item));
      if (!given.background && "packed" in item.body)
        stage.background = item.body.packed.background;
      this.given = { view: false, background: false };
    }
    const seconds = item.content instanceof StoredLayer && item.content.packed.motion?.seconds;
    if (seconds && seconds > 0) {
      stage.clock.loopSeconds = control("loop-seconds").valueAsNumber = Number(
        seconds.toPrecision(3),
      );
    }
    stage.scene.items.push(item);
  }

  /** More of a model takes the place of its preview. @param {Item} before @param {Item} item */
  #replace(before, item) {
    const { scene } = this.stage;
    const { position, angles, orientation, size } = before;
    Object.assign(item, { position, angles, orientation, size }).place();
    item.content.visible = before.content.visible;
    scene.items = scene.items.map((other) => (other === before ? item : other));
  }

  /** Images and buffers belong to the meta.json or the .gltf that they come with. @param {File[]} others */
  openDropped(others) {
    const main = others.filter(({ name }) => !COMPANION.test(name));
    return this.open(
      (main.length ? main : others.slice(0, 1)).map((blob) => ({ name: blob.name, blob, others })),
    );
  }

  /** @param {StoredLayer} layer */
  isUnsaved(layer) {
    return this.edits.count(layer, DELETED) !== (this.#saved.get(layer) ?? 0);
  }

  /** Saves each model that has had rows deleted, or else the first. */
  async save() {
    const models = this.stage.scene.items.flatMap(({ file, content }) =>
      content instanceof StoredLayer ? [{ file, layer: content }] : [],
    );
    const edited = models.filter(({ layer }) => this.edits.count(layer, DELETED));
    for (const { file, layer } of edited.length ? edited : models.slice(0, 1)) {
      const name = `${stemOf(file.name)}-clean.ply`;
      await withProgress(name, async (progress) => {
        const keep = layer.states.map((state) => Number(state !== DELETED));
        const deleted = this.edits.count(layer, DELETED);
        saveAs(await inWorker("save", { file, keep }, (done) => progress("Writing", done)), name);
        this.#saved.set(layer, deleted);
      });
    }
  }

  /** @param {Item} item */
  close(item) {
    const isUnsaved = item.content instanceof StoredLayer && this.isUnsaved(item.content);
    if (!isUnsaved || confirm(`Close ${item.file.name} without saving what you deleted?`))
      this.stage.remove(item);
  }
}

/** @param {string} name */
export const stemOf = (name) => name.replace(/(\.compressed)?\.[^.]*$/i, "");
