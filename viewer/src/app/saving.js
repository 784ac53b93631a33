// Saving cleaned models, and knowing which have work that would be lost.

/** @import { Changes } from "../formats/write.js" */
/** @import { Progress } from "../loading/files.js" */
/** @import { Edits } from "./edits.js" */
/** @import { Item } from "./scene.js" */
/** @import { Stage } from "./stage.js" */
import { invert, normalize, transform } from "../core/algebra.js";
import { InputError } from "../core/errors.js";
import { StoredLayer } from "../core/layer.js";
import { DELETED } from "../core/packed.js";
import { inWorker } from "../loading/client.js";
import { counted, saveAs, stemOf } from "./dom.js";
import { showNote, withProgress } from "./notices.js";

/** @typedef {Item & { content: StoredLayer }} Model */

/** @param {Item} item @returns {item is Model} */
export const isModel = (item) => item.content instanceof StoredLayer;

export class Saving {
  /** The work that each item had when it was last saved. @type {WeakMap<Item, unknown[]>} */
  #saved = new WeakMap();
  /** Resolves once every model's comments have arrived. @type {Promise<unknown>} */
  ready = Promise.resolve();

  /** @param {Stage} stage @param {Edits} edits */
  constructor(stage, edits) {
    this.stage = stage;
    this.edits = edits;
    addEventListener("beforeunload", (event) => {
      if (stage.scene.items.some((item) => this.isUnsaved(item))) event.preventDefault();
    });
  }

  /** @param {Promise<unknown>} comments */
  waitFor(comments) {
    this.ready = Promise.all([this.ready, comments]);
  }

  /** @param {Model} model */
  #workOn({ content, comments }) {
    return [this.edits.lastDeletion(content), comments.join("\n") || undefined];
  }

  /** Whether it differs from its file. @param {Model} model */
  isEdited(model) {
    return this.#workOn(model).some(Boolean);
  }

  /** Its comments are safe elsewhere. @param {Item} item */
  markCommentsKept(item) {
    if (isModel(item)) this.#saved.set(item, [this.#saved.get(item)?.[0], this.#workOn(item)[1]]);
  }

  /** @param {Item} item */
  isUnsaved(item) {
    if (!isModel(item) || !this.isEdited(item)) return false;
    return this.#workOn(item).some((part, index) => part !== this.#saved.get(item)?.[index]);
  }

  /** The model's file as it now is, and a function to call once that has been saved.
   * @param {Model} model @param {Pick<Changes, "format" | "count">} how @param {Progress} progress */
  async write(model, how, progress) {
    const { file, content: layer } = model;
    const work = this.#workOn(model);
    const keep = layer.states.map((state) => Number(state !== DELETED));
    if (!keep.subarray(0, how.count ?? layer.packed.count).includes(1))
      throw new InputError(file.name, "has nothing left to save", "Undo the deletion, or close it");
    const up = normalize(transform(invert(layer.matrix), this.stage.rig.up, 0));
    const comments = [
      `Vertical axis: ${up.map((part) => Number(part.toFixed(9))).join(" ")}`,
      ...model.comments,
    ];
    const changes = { ...how, keep, comments };
    const blob = await inWorker("save", { file, changes }, (done) => progress("Writing", done));
    return { blob, markSaved: () => this.#saved.set(model, work) };
  }

  /** Saves what is on screen: the visible models that were edited, or else all visible ones. */
  async save() {
    await this.ready;
    const models = this.stage.scene.items.filter(isModel);
    const visible = models.filter(({ content }) => content.visible);
    const edited = visible.filter((model) => this.isEdited(model));
    for (const model of edited.length ? edited : visible) await this.#saveOne(model);
    for (const { file } of models.filter((each) => !visible.includes(each) && this.isUnsaved(each)))
      showNote(`${file.name} is hidden, so it was not saved.`);
  }

  /** @param {Model} model */
  #saveOne(model) {
    const { count, packed, fullCount } = model.content;
    // No PLY can hold a clip.
    const format = packed.motion ? "skz" : "ply";
    const name = `${stemOf(model.file.name)}-clean.${format}`;
    const kept = counted(count - this.edits.count(model.content, DELETED), "Gaussian");
    return withProgress(name, async (progress) => {
      const { blob, markSaved } = await this.write(model, { format, count }, progress);
      saveAs(blob, name);
      markSaved();
      showNote(`Saved ${name}: ${kept}${count < fullCount ? ", at the size on screen" : ""}.`);
    });
  }

  /** @param {Item} item */
  close(item) {
    if (!this.isUnsaved(item) || confirm(`Close ${item.file.name} without saving your changes?`))
      this.stage.remove(item);
  }
}
