// How large a share of the Gaussians holds a frame rate.

import { clamp } from "./algebra.js";

/** A judgement takes this many frames and this much time. */
const [FRAMES, MILLISECONDS] = [3, 250];
/** After a size was too slow, it is not tried again for this many judgements. */
const PATIENCE = 20;

/** The display caps the frame rate, so spare time cannot be seen, and is probed for instead. */
export class Governor {
  /** @type {number[]} */
  #times = [];
  #ceiling = { share: Infinity, judgementsLeft: 0 };

  constructor(smallest = 0.01) {
    this.smallest = smallest;
  }

  /** The share for the next frames. @param {number} share @param {number} milliseconds Of the last frame.
   * @param {number} rate The frames a second to hold. */
  next(share, milliseconds, rate) {
    const times = this.#times;
    times.push(milliseconds);
    if (times.length < FRAMES || times.reduce((sum, time) => sum + time) < MILLISECONDS)
      return share;
    // The median ignores the frame that uploaded the last change.
    const load = (times.sort((a, b) => a - b)[times.length >> 1] * rate) / 1000;
    this.#times = [];
    if (load > 1.1) {
      this.#ceiling = { share: 0.95 * share, judgementsLeft: PATIENCE };
      return clamp(share * Math.max(0.95 / load, 0.3), this.smallest, 1);
    }
    const most = this.#ceiling.judgementsLeft-- > 0 ? this.#ceiling.share : 1;
    const grown = share * clamp(0.9 / load, 1.08, 1.5);
    return load > 1.03 ? share : Math.max(share, Math.min(grown, most, 1));
  }
}
