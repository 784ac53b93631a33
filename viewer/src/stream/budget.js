/** @import { View } from "../core/view.js" */
/** @import { StreamedLayer } from "./layer.js" */
import { Governor } from "../core/governor.js";

/** What a phone's or a computer's memory is trusted to hold. */
export const MOST_GAUSSIANS = matchMedia("(pointer: coarse)").matches ? 1.5e6 : 4e6;
const FIRST_BUDGET = MOST_GAUSSIANS / 4;

/** How many Gaussians the streamed scenes may draw between them. */
export class Budget {
  gaussians = FIRST_BUDGET;
  /** The frames a second that `gaussians` is adjusted to hold. With 0 it stays as it is. */
  frameRate = 30;
  #governor = new Governor(0);

  /** @param {StreamedLayer[]} layers @param {View} view
   * @param {boolean} isStill A still picture has no frame rate, so a slow device may draw more. */
  spend(layers, view, isStill = false) {
    const shown = layers.filter(({ visible }) => visible);
    const gaussians = Math.max(this.gaussians, isStill && this.frameRate ? FIRST_BUDGET : 0);
    for (const layer of shown) layer.look(view, gaussians / shown.length);
  }

  /** @param {StreamedLayer[]} layers @param {number} milliseconds That the last frame took. */
  pace(layers, milliseconds) {
    const shown = layers.filter(({ visible }) => visible);
    const drawn = shown.reduce((sum, { count }) => sum + count, 0);
    const least = shown.reduce((sum, { packed }) => sum + packed.count, 0);
    const now = Math.max(this.gaussians, least);
    // Levels take time to arrive, and until then a frame says little about the budget.
    if (!this.frameRate || !drawn || drawn > 1.3 * now) return;
    const share = Math.min(now, 2 * drawn) / MOST_GAUSSIANS;
    const next = this.#governor.next(share, milliseconds, this.frameRate);
    // A budget that is far from spent is not raised, and is cut from what was drawn.
    if (next < share || (next > share && now <= 2 * drawn)) this.gaussians = next * MOST_GAUSSIANS;
  }
}
