/** @import { View } from "../core/view.js" */
/** @import { StreamedLayer } from "./layer.js" */
import { Governor } from "../core/governor.js";

/** What a phone's or a computer's memory is trusted to hold. */
export const MOST_GAUSSIANS = matchMedia("(pointer: coarse)").matches ? 1.5e6 : 4e6;

/** How many Gaussians the streamed scenes may draw between them. */
export class Budget {
  gaussians = MOST_GAUSSIANS / 4;
  /** The frames a second that `gaussians` is adjusted to hold. With 0 it stays as it is. */
  frameRate = 30;
  #governor = new Governor();

  /** @param {StreamedLayer[]} layers @param {View} view */
  spend(layers, view) {
    const shown = layers.filter(({ visible }) => visible);
    for (const layer of shown) layer.look(view, this.gaussians / shown.length);
  }

  /** @param {StreamedLayer[]} layers @param {number} milliseconds That the last frame took. */
  pace(layers, milliseconds) {
    const shown = layers.filter(({ visible }) => visible);
    const drawn = shown.reduce((sum, { count }) => sum + count, 0);
    const least = shown.reduce((sum, { packed }) => sum + packed.count, 0);
    const now = Math.max(this.gaussians, least);
    // Levels take time to arrive, and until then a frame says little about the budget.
    if (!this.frameRate || !drawn || drawn > 1.3 * now) return;
    const share = this.#governor.next(now / MOST_GAUSSIANS, milliseconds, this.frameRate);
    this.gaussians = Math.min(share * MOST_GAUSSIANS, Math.max(now, 2 * drawn));
  }
}
