/** @import { FileRef, Progress } from "./files.js" */
/** @import { TASKS } from "./worker.js" */
import { InputError } from "../core/errors.js";
import { StoredLayer } from "../core/layer.js";
import { bytesOf } from "../formats/bytes.js";
import { decodePixels } from "../formats/pixels.js";
import { download } from "./files.js";
import { spawnWorker } from "./spawn.js";

/**
 * Runs one of worker.js's tasks. A worker takes one at a time.
 * @template {keyof typeof TASKS} Task
 * @param {Worker} worker @param {Task} task @param {Parameters<(typeof TASKS)[Task]>[0]} input
 * @param {(fraction: number) => void} [report]
 * @returns {Promise<Awaited<ReturnType<(typeof TASKS)[Task]>>["result"]>}
 */
export function ask(worker, task, input, report) {
  return new Promise((resolve, reject) => {
    worker.onerror = (event) => reject(new Error(event.message ?? "A worker could not start."));
    worker.onmessage = ({ data, ports }) => {
      if ("favour" in data) grant(data, ports[0]);
      else if ("fraction" in data) report?.(data.fraction);
      else if (data.error) reject(new InputError(data.error[0], data.error[1], data.error[2]));
      else resolve(data.result);
    };
    worker.postMessage({ task, input });
  });
}

/** @param {{ favour: "bytesOf" | "decodePixels", input: unknown[] }} wish @param {MessagePort} port */
async function grant({ favour, input }, port) {
  try {
    port.postMessage({
      result: await Reflect.apply({ bytesOf, decodePixels }[favour], null, input),
    });
  } catch (error) {
    port.postMessage({ error });
  }
}

/** Runs a task in a worker of its own, whose memory goes with it.
 * @template {keyof typeof TASKS} Task
 * @param {Task} task @param {Parameters<(typeof TASKS)[Task]>[0]} input
 * @param {(fraction: number) => void} [report] */
export function inWorker(task, input, report) {
  const worker = spawnWorker();
  return ask(worker, task, input, report).finally(() => worker.terminate());
}

/** @param {FileRef} file @param {Progress} [progress]
 * @param {(layer: StoredLayer) => Promise<void>} [preview] Gets an elastic model, larger each time, as it arrives. */
export async function loadLayer(file, progress, preview) {
  const previews = preview && /\.skz$/i.test(file.name) ? new Previews(file.name, preview) : null;
  try {
    await download(file, progress, (part) => previews?.add(part));
  } finally {
    await previews?.stop();
  }
  const packed = await inWorker("load", { file }, (done) => progress?.("Decoding", done));
  if (!packed.count) throw new InputError(file.name, "holds no Gaussians", "Open another model");
  return new StoredLayer(file.name, packed);
}

/** Decodes what has arrived whenever that has doubled, which at most doubles the work. */
class Previews {
  /** @type {Uint8Array<ArrayBuffer>[]} */
  #parts = [];
  #size = 0;
  #nextSize = 1;
  /** @type {Promise<void> | null} */
  #running = null;

  /** @param {string} name @param {(layer: StoredLayer) => Promise<void>} show */
  constructor(name, show) {
    this.name = name;
    this.show = show;
  }

  /** @param {Uint8Array<ArrayBuffer>} part */
  add(part) {
    this.#parts.push(part);
    this.#size += part.length;
    this.#startIfDue();
  }

  stop() {
    this.#size = 0;
    return this.#running;
  }

  #startIfDue() {
    if (this.#running || this.#size < this.#nextSize) return;
    this.#nextSize = 2 * this.#size;
    const file = { name: this.name, blob: new Blob(this.#parts) };
    this.#running = inWorker("load", { file, isPartial: true })
      .then((packed) => (packed.count ? this.show(new StoredLayer(file.name, packed)) : undefined))
      // If the file is damaged, reading all of it will say so.
      .catch(() => {})
      .then(() => {
        this.#running = null;
        this.#startIfDue();
      });
  }
}
