// What a user sets in the page, and which travels in its link and in a saved page.

import { InputError } from "../core/errors.js";
import { control } from "./dom.js";
import { showError } from "./notices.js";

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

  /** A field's value, which is set as if by the user. @param {string} id */
  addField(id, get = () => control(id).value) {
    const set = (/** @type {string} */ value) =>
      Object.assign(control(id), { value }).dispatchEvent(new Event("input"));
    this.add(id, { get, set });
  }

  get values() {
    return Object.fromEntries([...this.#all].map(([name, { get }]) => [name, get()]));
  }

  /** Each as a link has it: text as it is, and anything else as JSON. */
  get texts() {
    return new Map(
      Object.entries(this.values).map(([name, value]) => [
        name,
        typeof value === "string" ? value : JSON.stringify(value ?? null),
      ]),
    );
  }

  /** @param {Record<string, unknown>} values */
  restore(values) {
    for (const [name, { set }] of this.#all)
      if (values[name] != null) attempt("This page", name, () => set(values[name]));
  }

  /** @param {URLSearchParams} texts */
  follow(texts) {
    for (const [name, { get, set }] of this.#all) {
      const text = texts.get(name);
      if (text !== null)
        attempt("This link", name, () => set(typeof get() === "string" ? text : JSON.parse(text)));
    }
  }
}

/** One bad setting does not cost the others. @param {string} source @param {string} name @param {() => void} set */
function attempt(source, name, set) {
  try {
    set();
  } catch {
    showError(new InputError(source, `has an unusable "${name}"`, "Ask for it again"));
  }
}

/** Throws unless it is a list of so many finite numbers. @param {unknown} value @param {number} count
 * @returns {number[]} */
export function numbersIn(value, count) {
  if (!(Array.isArray(value) && value.length === count && value.every(Number.isFinite)))
    throw new TypeError(`It is not ${count} numbers.`);
  return value;
}
