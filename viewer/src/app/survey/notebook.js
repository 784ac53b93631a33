// One model's survey: its changes, which can be undone, and keeping them.

/** @import { Vector } from "../../core/algebra.js" */
/** @import { Survey } from "../../core/survey.js" */
/** @import { Item } from "../scene.js" */
/** @import { MapReference } from "./frame.js" */
import { invert, multiply, transform, translation } from "../../core/algebra.js";
import { blame, InputError } from "../../core/errors.js";
import { NO_SURVEY, surveyBeside, surveyIn, toCapture } from "../../core/survey.js";
import { Frame, mapOf } from "./frame.js";

/** Its events are "change", and "error" with the cause as `detail`. */
export class Notebook extends EventTarget {
  /** Never changed in place, so that undoing is going back to an earlier one. */
  survey = NO_SURVEY;
  /** The last one that the model's file or its server is known to hold. */
  kept = NO_SURVEY;
  /** @type {Survey[]} */
  done = [];
  /** @type {Survey[]} */
  undone = [];
  /** The file in which the server keeps it. */
  storedIn = "";
  /** Resolves once all changes so far have been sent, or have failed to be. */
  settled = Promise.resolve();
  #inFile = NO_SURVEY;
  #revision = "";
  #hasFailed = false;
  #url;

  /** @param {Item} item @param {MapReference | null} map
   * @param {string | undefined} url Where splatkit/viewer/surveys.py answers for this model. */
  constructor(item, map, url) {
    super();
    this.item = item;
    const packed = item.body && "packed" in item.body ? item.body.packed : null;
    this.map = map ?? (packed && mapOf(packed));
    this.fromRows = packed ? toCapture(packed) : translation([0, 0, 0]);
    this.#url = url;
    /** Nothing is to be changed before this resolves. */
    this.opened = this.#inTurn(async () => {
      this.survey = this.kept = this.#inFile = surveyIn(packed?.place ?? []);
      const { survey, blob } = item.file;
      if (survey && blob) {
        const beside = await surveyBeside(survey, blob).catch((error) => {
          throw blame(survey.name, error);
        });
        this.survey = this.kept = beside ?? this.survey;
      }
      if (!url) return;
      const state = await this.#ask(url);
      this.map = state.map ?? this.map;
      this.survey = this.kept = state.survey ?? this.survey;
    });
  }

  get isAsInFile() {
    return JSON.stringify(this.survey) === JSON.stringify(this.#inFile);
  }

  get frame() {
    return new Frame(this.survey.calibration, this.map);
  }

  /** From the capture's coordinates to the world's, wherever the model has been put in it. */
  get matrix() {
    return multiply(this.item.body?.matrix ?? this.fromRows, invert(this.fromRows));
  }

  /** @param {Vector} vector @param {number} [w] 0 for a direction. */
  toWorld(vector, w) {
    return transform(this.matrix, vector, w);
  }

  /** @param {Vector} vector @param {number} [w] 0 for a direction. */
  fromWorld(vector, w) {
    return transform(invert(this.matrix), vector, w);
  }

  /** @param {Partial<Survey>} changes */
  change(changes) {
    this.undone = [];
    this.#goTo({ ...this.survey, ...changes }, this.done);
  }

  undo() {
    this.#goTo(this.done.pop(), this.undone);
  }

  redo() {
    this.#goTo(this.undone.pop(), this.done);
  }

  /** @param {Survey | undefined} survey @param {Survey[]} history */
  #goTo(survey, history) {
    if (!survey) return;
    history.push(this.survey);
    this.survey = survey;
    this.dispatchEvent(new Event("change"));
    this.#inTurn(() => this.#send());
  }

  async #send() {
    const { survey } = this;
    if (!this.#url || survey === this.kept) return;
    const body = JSON.stringify({ survey, revision: this.#revision });
    await this.#ask(this.#url, { method: "PUT", body });
    this.kept = survey;
    this.#hasFailed = false;
  }

  /** @param {string} url @param {RequestInit} [request] */
  async #ask(url, request) {
    const response = await fetch(url, request).catch(() => null);
    if (!response?.ok) {
      const why = response ? await response.text() : "splatkit view does not answer.";
      const remedy = "Until that is mended, Save keeps them in a copy of the model";
      throw new InputError("Measurements and labels", `are not being kept. ${why}`, remedy);
    }
    const state = await response.json();
    [this.#revision, this.storedIn] = [state.revision, state.file];
    return state;
  }

  /** Of several failures in a row, one is reported. @param {() => Promise<void>} task */
  #inTurn(task) {
    this.settled = this.settled
      .then(task)
      .catch((error) => {
        const detail = blame(this.item.file.name, error);
        if (!this.#hasFailed) this.dispatchEvent(new CustomEvent("error", { detail }));
        this.#hasFailed = true;
      })
      .then(() => void this.dispatchEvent(new Event("change")));
    return this.settled;
  }
}
