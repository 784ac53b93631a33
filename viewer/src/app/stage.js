/** @import { Renderer } from "../core/frame.js" */
/** @import { Style } from "../core/layer.js" */
/** @import { View } from "../core/view.js" */
import { LOOP_SECONDS } from "../onnx/generator.js";
import { Budget } from "../stream/budget.js";
import { Rig } from "./rig.js";
import { Scene } from "./scene.js";

/** Slower frames than this are drawn at half resolution while the camera moves. */
const SLOW_MILLISECONDS = 60;
/** After this long without a move, the picture counts as still. */
const STILL_MILLISECONDS = 700;

/**
 * Draws the scene whenever it changes, and rests otherwise. Its events are "tick" before a frame,
 * "frame" after it, "paced" once the GPU has drawn one of a series, "rest" when the camera stops,
 * and "change" when the scene's content does.
 */
export class Stage extends EventTarget {
  rig = new Rig(() => this.invalidate());
  background = [0, 0, 0];
  /** @type {Style} */
  style = {};
  /** @type {"auto" | "full" | "half"} */
  resolution = "auto";
  /** The time that moving content is shown at runs from 0 to 1. */
  clock = { time: 0, isPlaying: true, loopSeconds: LOOP_SECONDS };
  budget = new Budget();
  /** Since the last tick. */
  seconds = 0;
  /** Between the last two frames. */
  frameMilliseconds = 0;
  /** In a row. One alone may only have compiled a shader. */
  #slowFrames = 0;
  #isStill = true;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #stillTimer;
  #isStale = false;
  #hasFailed = false;
  /** @type {Promise<void> | null} */
  #looping = null;
  /** @type {Promise<unknown>} */
  #busy = Promise.resolve();

  /** @param {HTMLCanvasElement} canvas @param {Renderer} renderer @param {(error: unknown) => void} report */
  constructor(canvas, renderer, report) {
    super();
    this.canvas = canvas;
    this.renderer = renderer;
    this.report = report;
    this.scene = new Scene(renderer);
    renderer.onStale = () => this.invalidate();
    renderer.onFailure = (error) => this.#fail(error);
    new ResizeObserver(() => this.invalidate()).observe(canvas);
  }

  /** In CSS pixels, as the pointer sees it. */
  get view() {
    return this.rig.view(this.canvas.clientWidth, this.canvas.clientHeight);
  }

  get isAnimated() {
    const { generators, stored } = this.scene;
    return (
      generators.some((layer) => layer.visible && layer.isAnimated) ||
      stored.some((layer) => layer.visible && layer.packed.motion)
    );
  }

  invalidate() {
    this.#isStale = true;
    this.#looping ??= this.#loop();
  }

  changed() {
    this.dispatchEvent(new Event("change"));
    this.invalidate();
  }

  /** Resolves once nothing is left to download or to draw. */
  async idle() {
    const isStreaming = () =>
      this.scene.streams.some(({ isLoading }) => isLoading || !this.#isStill);
    while (this.#looping || isStreaming())
      await (this.#looping ?? new Promise((resolve) => setTimeout(resolve, 20)));
    await this.renderer.finished();
  }

  /** @param {import("./scene.js").Item} item */
  remove(item) {
    this.scene.items = this.scene.items.filter((other) => other !== item);
    this.#inTurn(async () => "destroy" in item.content && item.content.destroy());
    this.changed();
  }

  /** A view, by default the present one, as a PNG without the interface.
   * @param {View} [view] @returns {Promise<Blob>} */
  screenshot(view) {
    return this.#inTurn(async () => {
      await this.#draw(1, true, view);
      if (view) this.invalidate();
      return new Promise((resolve, reject) => {
        this.canvas.toBlob((blob) =>
          blob ? resolve(blob) : reject(new Error("The picture could not be read.")),
        );
      });
    });
  }

  async #loop() {
    let [ticked, shown] = [performance.now(), 0];
    /** Waiting for the frame before last keeps the GPU fed, but never far behind the input. */
    let previous = Promise.resolve();
    do {
      await new Promise(requestAnimationFrame);
      const started = performance.now();
      const hasMoved = this.#tick((started - ticked) / 1000);
      ticked = started;
      const isRunning = this.#isStale;
      const isCoarse =
        this.resolution === "half" ||
        (this.resolution === "auto" && this.#slowFrames > 1 && this.rig.isMoving);
      await this.#inTurn(() => this.#draw(isCoarse ? 0.5 : 1, false)).catch((error) =>
        this.#fail(error),
      );
      this.dispatchEvent(new Event("frame"));
      const done = this.renderer.finished().then(() => {
        const now = performance.now();
        const cost = now - Math.max(shown, started);
        const isSlow = cost > SLOW_MILLISECONDS;
        if (hasMoved) this.budget.pace(this.scene.streams, cost);
        if (!isCoarse) this.#slowFrames = isSlow ? this.#slowFrames + 1 : 0;
        this.frameMilliseconds = now - shown;
        if (shown && isRunning) this.dispatchEvent(new Event("paced"));
        shown = now;
      });
      await previous;
      previous = done.catch(() => {});
    } while (this.#isStale && !this.#hasFailed);
    this.#looping = null;
    if (this.#isStill) return;
    this.#stillTimer = setTimeout(() => {
      this.#isStill = true;
      this.#stream();
    }, STILL_MILLISECONDS);
  }

  /** Returns whether anything moved. @param {number} seconds */
  #tick(seconds) {
    const { rig, clock } = this;
    this.#isStale = false;
    this.seconds = seconds;
    this.dispatchEvent(new Event("tick"));
    const wasMoving = rig.isMoving;
    rig.advance(seconds);
    if (wasMoving && !rig.isMoving) this.dispatchEvent(new Event("rest"));
    const isPlaying = clock.isPlaying && this.isAnimated;
    if (isPlaying) clock.time = (clock.time + seconds / clock.loopSeconds) % 1;
    this.dispatchEvent(new Event("time"));
    this.#isStale ||= rig.isMoving || isPlaying;
    clearTimeout(this.#stillTimer);
    if (wasMoving || isPlaying) this.#isStill = false;
    this.#stream();
    return wasMoving || isPlaying;
  }

  #stream() {
    const { streams } = this.scene;
    for (const layer of streams)
      Object.assign(layer, { onChange: () => this.changed(), onError: this.report });
    this.budget.spend(streams, this.view, this.#isStill);
  }

  /** @param {number} share Of the display's resolution. @param {boolean} exact @param {View} [other] */
  async #draw(share, exact, other) {
    if (this.#hasFailed) return;
    const { canvas, scene, renderer, background, style } = this;
    const sides = [canvas.clientWidth, canvas.clientHeight];
    const density = Math.min(share * devicePixelRatio, renderer.largestSide / Math.max(...sides));
    const [width, height] = sides.map((side) => Math.max(Math.round(side * density), 1));
    const view = other ?? this.rig.view(width, height);
    for (const layer of scene.generators.filter(({ visible }) => visible)) {
      await layer.update(view, this.clock.time).catch((error) => this.#switchOff(layer, error));
    }
    const { layers, meshes, imagePass } = scene;
    for (const layer of scene.stored) layer.time = this.clock.time;
    await renderer
      .draw({ view, layers, meshes, imagePass, background, style, exact })
      .catch((error) => {
        if (!imagePass) throw error;
        this.#switchOff(imagePass, error);
      });
  }

  /** @param {{ visible: boolean }} content @param {unknown} error */
  #switchOff(content, error) {
    content.visible = false;
    this.report(error);
    this.changed();
  }

  /** @param {unknown} error */
  #fail(error) {
    if (!this.#hasFailed) this.report(error);
    this.#hasFailed = true;
  }

  /** Frames wait on ONNX graphs, and nothing may change under one meanwhile.
   * @template T @param {() => Promise<T>} task */
  #inTurn(task) {
    const result = this.#busy.then(task);
    this.#busy = result.catch(() => {});
    return result;
  }
}
