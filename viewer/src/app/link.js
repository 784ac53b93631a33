// The page's address, which holds the view and each setting that differs from how the scene opened.

/** @import { Viewpoint } from "./rig.js" */
/** @import { Settings } from "./settings.js" */
/** @import { Stage } from "./stage.js" */
import { clamp, length, subtract } from "../core/algebra.js";

/** Position, target, up, field of view and roll. `--start-view` reads this too. @param {Viewpoint} viewpoint */
export function formatView({ position, target, up, fieldOfView, roll = 0 }) {
  const places = clamp(5 - Math.floor(Math.log10(length(subtract(position, target)))), 0, 30);
  /** @type {(numbers: number[], decimals: number) => number[]} */
  const rounded = (numbers, decimals) => numbers.map((number) => Number(number.toFixed(decimals)));
  const numbers = [
    ...rounded([...position, ...target], places),
    ...rounded([...up, fieldOfView, roll], 4),
  ];
  return numbers.join().replaceAll("+", "");
}

/** Null for a text that holds no view. @param {string | null} text @returns {Viewpoint | null} */
export function parseView(text) {
  const numbers = text?.split(",").map(Number);
  if (numbers?.length !== 11 || !numbers.every((number) => Math.abs(number) < 1e30)) return null;
  const [position, target, up] = [0, 3, 6].map((start) => numbers.slice(start, start + 3));
  if (!length(up) || !length(subtract(position, target))) return null;
  return { position, target, up, fieldOfView: clamp(numbers[9], 1, 150), roll: numbers[10] };
}

const parseHash = () => new URLSearchParams(location.hash.slice(1));

export class Link {
  /** What the address held when the page was opened, until that has been followed. */
  #asked = parseHash();
  /** The settings as the scene opened with them. Until then the address is left alone.
   * @type {Map<string, string> | null} */
  #usual = null;
  /** The name of the dropped file that the address is for. */
  #file = "";

  /** @param {Stage} stage @param {Settings} settings */
  constructor(stage, settings) {
    this.stage = stage;
    this.settings = settings;
    for (const type of ["rest", "change"]) stage.addEventListener(type, () => this.write());
    addEventListener("hashchange", () => {
      this.#asked = parseHash();
      this.followView();
      this.#followSettings();
    });
  }

  /** An address cannot bring a dropped file back, but holds once that is dropped again.
   * @param {string} name Of the first file, or empty if the page came with it. */
  isFor(name) {
    this.#usual = null;
    this.#file = name;
    if ((this.#asked.get("file") ?? "") !== name) this.#asked = new URLSearchParams();
  }

  followView() {
    const viewpoint = parseView(this.#asked.get("view"));
    if (!viewpoint) return;
    this.stage.rig.goTo(viewpoint);
    this.stage.rig.arrive();
  }

  /** Call once the scene is open. */
  start() {
    this.#usual = this.settings.texts;
    this.#followSettings();
  }

  #followSettings() {
    if (!this.#usual) return;
    const asked = this.#asked;
    this.#asked = new URLSearchParams();
    this.settings.follow(asked);
    this.stage.changed();
  }

  write() {
    const usual = this.#usual;
    if (!usual || !this.stage.scene.items.length) return;
    const fields = new URLSearchParams([
      ["view", formatView(this.stage.rig.viewpoint)],
      ...(this.#file ? [["file", this.#file]] : []),
      ...[...this.settings.texts].filter(([name, text]) => text !== usual.get(name)),
    ]);
    const hash = `#${String(fields).replaceAll("%2C", ",")}`;
    if (hash !== location.hash) history.replaceState(null, "", hash);
  }
}
