// A scene too large to hold, drawn from the levels of detail of a streamed SOG. The coarsest level
// is always in memory, and a leaf goes on showing what it has until another level has arrived.

/** @import { Packed } from "../core/packed.js" */
/** @import { View } from "../core/view.js" */
/** @import { Leaf, Range } from "../formats/lod-meta.js" */
/** @import { FileRef, Progress } from "../loading/files.js" */
import { blame, InputError, tooMany } from "../core/errors.js";
import { Layer, StoredLayer } from "../core/layer.js";
import { bytesOf, decodeText } from "../formats/bytes.js";
import { readLodMeta } from "../formats/lod-meta.js";
import { loadLayer } from "../loading/client.js";
import { beside, download } from "../loading/files.js";
import { apparentSizes, chooseLevels, spacingOf } from "./choice.js";
import { Fetcher } from "./fetcher.js";
import { join, Parts, rowsIn } from "./parts.js";

const PLAN_MILLISECONDS = 100;
/** Finer levels may arrive before the coarser ones that make room for them, up to this much. */
const OVERDRAFT = 1.25;

/** @param {FileRef} file @param {number} capacity The renderer's. @param {Progress} [progress] */
export async function openStream(file, capacity, progress) {
  const text = decodeText(await bytesOf(await download(file, progress)));
  const fetcher = new Fetcher(file);
  try {
    const { leaves, coarsest, environment, attributes, antialiased } = readLodMeta(file.name, text);
    if (coarsest < 0) throw new InputError(file.name, "holds no Gaussians", "Open another model");
    const ranges = leaves.map((leaf) => leaf.ranges[coarsest]);
    const count = ranges.reduce((sum, range) => sum + range.count, 0);
    if (count > capacity) throw tooMany(file.name, count, capacity);
    const files = Map.groupBy(
      ranges.filter((range) => range.count),
      (range) => range.file,
    );
    const [fetched, sky] = await Promise.all([
      fetcher.fetchAll(files, (fraction) => progress?.("Downloading", fraction)),
      environment && loadLayer(beside(file, environment)),
    ]);
    const [[first]] = fetched.values();
    const { whole, views } = join(
      ranges.map(({ file }) => fetched.get(file)?.shift() ?? noRows(first)),
    );
    const packed = { ...whole, ...attributes };
    packed.antialiased = antialiased || packed.antialiased || first.antialiased;
    return new StreamedLayer(file.name, leaves, packed, views, sky ? [sky] : [], fetcher);
  } catch (error) {
    fetcher.destroy();
    throw blame(file.name, error);
  }
}

export class StreamedLayer extends Layer {
  /** Called when other rows are to be drawn. */
  onChange = () => {};
  /** @type {(error: Error) => void} */
  onError = reportError;
  #leaves;
  #coarsest;
  #always;
  #fetcher;
  #parts;
  /** The level that each leaf shows. @type {number[]} */
  #levels;
  /** The level that is on its way, by leaf. @type {Map<number, number>} */
  #coming = new Map();
  /** @type {{ view: View, budget: number } | null} */
  #wish = null;
  #isPlanDue = false;

  /** @param {string} name @param {Leaf[]} leaves @param {Packed} packed The coarsest level.
   * @param {Packed[]} coarsest The same by leaf. @param {StoredLayer[]} always @param {Fetcher} fetcher */
  constructor(name, leaves, packed, coarsest, always, fetcher) {
    super(name, packed.count);
    this.packed = packed;
    this.antialiased = packed.antialiased;
    this.matrix = new StoredLayer(name, packed).matrix;
    /** The rows of the finest level. `count` is what is drawn now. */
    this.fullCount = leaves.reduce((sum, { ranges }) => sum + ranges[0].count, 0);
    this.#leaves = leaves;
    this.#coarsest = coarsest;
    this.#always = always;
    this.#fetcher = fetcher;
    this.#parts = new Parts(name, [...coarsest]);
    this.#levels = leaves.map(({ ranges }) => ranges.length - 1);
    fetcher.onRetry = () => this.#planSoon();
    fetcher.onFailure = (error) => {
      const [subject, cause, remedy] = blame(name, error).parts;
      const meanwhile = "The viewer keeps trying, and shows less detail there meanwhile";
      this.onError(new InputError(subject, cause, `${remedy}. ${meanwhile}`));
    };
  }

  /** What renderers draw and rays hit. */
  get parts() {
    const { matrix, visible, opacity, antialiased } = this;
    return [...this.#parts.layers, ...this.#always].map((part) =>
      Object.assign(part, { matrix, visible, opacity, antialiased }),
    );
  }

  /** Until all that was asked for has arrived, or has failed for now. */
  get isLoading() {
    return this.#isPlanDue || this.#coming.size > 0;
  }

  /** Asks for the levels that suit a view. @param {View} view @param {number} budget In Gaussians. */
  look(view, budget) {
    this.#wish = { view, budget };
    this.#planSoon();
  }

  destroy() {
    this.#wish = null;
    this.#fetcher.destroy();
  }

  #planSoon() {
    if (this.#isPlanDue) return;
    this.#isPlanDue = true;
    setTimeout(() => {
      this.#isPlanDue = false;
      this.#plan();
    }, PLAN_MILLISECONDS);
  }

  #plan() {
    if (!this.#wish) return;
    const { view, budget } = this.#wish;
    const coming = [...this.#coming].map(([leaf, level]) => this.#changeOf(leaf, level, 0));
    const wanted = this.#wantedChanges(view, budget, this.count + growthOf(coming));
    let room =
      OVERDRAFT * budget - this.count - growthOf(coming.filter(({ growth }) => growth > 0));
    for (const [path, changes] of Map.groupBy(wanted, ({ range }) => range.file)) {
      const isHeld =
        !path || changes.every(({ level }) => level === this.#leaves[0].ranges.length - 1);
      if (!isHeld && !this.#fetcher.isFree(path)) continue;
      const fitting = changes.filter(({ growth }) => {
        if (growth > Math.max(room, 0)) return false;
        room -= Math.max(growth, 0);
        return true;
      });
      if (fitting.length) this.#bring(isHeld ? null : path, fitting);
    }
  }

  /** Those that make room, and then those that add detail, where it is most lacking first.
   * @param {View} view @param {number} budget @param {number} count Once all under way has arrived. */
  #wantedChanges(view, budget, count) {
    const sizes = apparentSizes(this.#leaves, this.matrix, view);
    const changes = chooseLevels(this.#leaves, sizes, budget)
      .map((wanted, leaf) => this.#changeOf(leaf, wanted, sizes[leaf]))
      .filter(({ leaf, level }) => level !== this.#levels[leaf] && !this.#coming.has(leaf))
      .sort((a, b) => b.spacing - a.spacing);
    const finer = changes.filter(({ leaf, level }) => level < this.#levels[leaf]);
    // Detail that is no longer needed stays until its room is, the least visible going first.
    let excess = count + growthOf(finer) - budget;
    const coarser = changes.toReversed().filter(({ leaf, level, growth }) => {
      if (level < this.#levels[leaf] || excess <= 0) return false;
      excess += growth;
      return true;
    });
    return [...coarser, ...finer];
  }

  /** Where a level's file is failing, the next coarser level stands in.
   * @param {number} leaf @param {number} wanted @param {number} size */
  #changeOf(leaf, wanted, size) {
    const [{ ranges }, shown] = [this.#leaves[leaf], this.#levels[leaf]];
    let level = wanted;
    while (
      level !== shown &&
      level < ranges.length - 1 &&
      this.#fetcher.isPaused(ranges[level].file)
    )
      level++;
    return {
      leaf,
      level,
      range: ranges[level],
      growth: ranges[level].count - ranges[shown].count,
      spacing: spacingOf(this.#leaves[leaf], size, shown),
    };
  }

  /** @param {string | null} path Null for rows that need no download.
   * @param {{ leaf: number, level: number, range: Range }[]} changes */
  async #bring(path, changes) {
    for (const { leaf, level } of changes) this.#coming.set(leaf, level);
    const ranges = changes.map(({ range }) => range);
    const pieces = await (path
      ? this.#fetcher.fetch(path, ranges).catch(() => null)
      : changes.map(({ leaf, range }) =>
          range.count ? this.#coarsest[leaf] : noRows(this.packed),
        ));
    for (const [k, { leaf, level }] of changes.entries()) {
      this.#coming.delete(leaf);
      if (!pieces) continue;
      this.#levels[leaf] = level;
      this.#parts.pieces[leaf] = pieces[k];
    }
    if (pieces) {
      this.#parts.update();
      this.count = rowsIn(this.#parts.pieces);
      this.onChange();
    }
    this.#plan();
  }
}

/** @param {{ growth: number }[]} changes */
function growthOf(changes) {
  return changes.reduce((sum, { growth }) => sum + growth, 0);
}

/** @param {Packed} like @returns {Packed} */
function noRows(like) {
  return { ...like, count: 0, geometry: new Uint32Array(), harmonics: new Uint32Array() };
}
