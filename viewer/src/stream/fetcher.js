/** @import { Range } from "../formats/lod-meta.js" */
/** @import { FileRef } from "../loading/files.js" */
import { ask } from "../loading/client.js";
import { beside } from "../loading/files.js";
import { spawnWorker } from "../loading/spawn.js";
import { MOST_GAUSSIANS } from "./budget.js";

const WORKERS = 3;
/** In milliseconds, after each failure of a file. The last one repeats. */
const PAUSES = [300, 1000, 3000, 10_000];
/** A file that fails this often in a row is told of, unless one was within so many milliseconds. */
const [ATTEMPTS, QUIET] = [3, 60_000];

/** Gets rows of a streamed scene's files. Each file has one worker, which may still hold it. */
export class Fetcher {
  /** Called when a file that failed may be tried again. */
  onRetry = () => {};
  /** @type {(error: unknown) => void} */
  onFailure = () => {};
  #workers = Array.from({ length: WORKERS }, () => ({ worker: spawnWorker(), isBusy: false }));
  /** @type {Map<string, number>} */
  #numbers = new Map();
  /** @type {Map<string, { times: number, pause: Promise<void> | null }>} */
  #failures = new Map();
  #toldAt = -Infinity;

  /** @param {FileRef} index */
  constructor(index) {
    this.index = index;
  }

  /** @param {string} path */
  isFree(path) {
    return !this.#workerOf(path).isBusy;
  }

  /** Whether it failed too lately to be tried again. @param {string} path */
  isPaused(path) {
    return Boolean(this.#failures.get(path)?.pause);
  }

  /** One attempt, at a file that `isFree`. @param {string} path @param {Range[]} ranges */
  async fetch(path, ranges) {
    const own = this.#workerOf(path);
    own.isBusy = true;
    try {
      const [file, keptRows] = [beside(this.index, path), (2 * MOST_GAUSSIANS) / WORKERS];
      const pieces = await ask(own.worker, "ranges", { file, ranges, keptRows });
      this.#failures.delete(path);
      return pieces;
    } catch (error) {
      this.#noteFailure(path, error);
      throw error;
    } finally {
      own.isBusy = false;
    }
  }

  /** For files without which there is no picture.
   * @param {Map<string, Range[]>} files @param {(fraction: number) => void} report */
  async fetchAll(files, report) {
    /** @type {Map<string, Awaited<ReturnType<Fetcher["fetch"]>>>} */
    const fetched = new Map();
    const queues = this.#workers.map(async (worker) => {
      for (const [path, ranges] of files) {
        for (let attempt = 1; this.#workerOf(path) === worker && !fetched.has(path); attempt++) {
          await this.#failures.get(path)?.pause;
          await this.fetch(path, ranges).then(
            (pieces) => report(fetched.set(path, pieces).size / files.size),
            (error) => attempt < ATTEMPTS || Promise.reject(error),
          );
        }
      }
    });
    await Promise.all(queues);
    return fetched;
  }

  destroy() {
    for (const { worker } of this.#workers) worker.terminate();
    this.#workers = [];
  }

  /** @param {string} path */
  #workerOf(path) {
    if (!this.#numbers.has(path)) this.#numbers.set(path, this.#numbers.size % WORKERS);
    return this.#workers[this.#numbers.get(path) ?? 0];
  }

  /** @param {string} path @param {unknown} error */
  #noteFailure(path, error) {
    const failure = this.#failures.get(path) ?? { times: 0, pause: null };
    const milliseconds = PAUSES[Math.min(failure.times++, PAUSES.length - 1)];
    failure.pause = new Promise((resolve) => setTimeout(resolve, milliseconds)).then(() => {
      failure.pause = null;
      this.onRetry();
    });
    this.#failures.set(path, failure);
    if (failure.times !== ATTEMPTS || performance.now() < this.#toldAt + QUIET) return;
    this.#toldAt = performance.now();
    this.onFailure(error);
  }
}
