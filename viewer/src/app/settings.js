// What a user sets in the page, and which travels in its link and in a saved page.

/**
 * @typedef {object} Setting
 * @property {() => unknown} get As JSON can hold it.
 * @property {(value: any) => void} set The value may come from anybody's link, and be anything.
 */

export class Settings {
  /** @type {Map<string, Setting>} */
  #all = new Map();

  /** @param {string} name Its key in the manifest and in links. @param {Setting} setting */
  add(name, setting) {
    this.#all.set(name, setting);
  }

  get values() {
    return Object.fromEntries([...this.#all].map(([name, { get }]) => [name, get()]));
  }

  /** @param {Record<string, unknown>} values */
  restore(values) {
    for (const [name, { set }] of this.#all) if (values[name] != null) set(values[name]);
  }
}
