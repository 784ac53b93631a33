import type { Camera, Object3D, Vector3, WebGPURenderer } from "three/webgpu";

export interface LoadOptions {
  /** `stage` is "Downloading" or "Decoding"; `fraction` runs from 0 to 1 in each. */
  onProgress?: (stage: string, fraction: number) => void;
  /** For a streamed scene: more has arrived. An application that renders on demand should render. */
  onChange?: () => void;
  /** For a streamed scene: a file keeps failing. It is still retried. The default is `reportError`. */
  onError?: (error: Error) => void;
  /** For an .onnx generator: the module `onnxruntime-web`. */
  runtime?: object;
}

/** Gaussians in the scene graph. Move, turn, scale, parent and hide it like any other object. */
export interface SplatModel extends Object3D {
  readonly gaussians: number;
  /** How many are drawn now, of a streamed scene or an elastic model. */
  readonly drawn: number;
  /** Whether a streamed scene still awaits detail for the view that was last rendered. */
  readonly isLoading: boolean;
  /** The world position of the model's origin, for geo-referenced files. It is not applied. */
  readonly offset: Vector3;
  opacity: number;
  /** The share of an elastic model's Gaussians that is drawn, up to 1. */
  keep: number;
  /** The time of a clip, from 0 to 1, or a generator's `time` input. */
  time: number;
  /** Turns and moves the model so that its subject stands upright at its parent's origin.
   * Resolves to the subject's radius. */
  standUpright(): Promise<number>;
  /** Takes it out of the scene, and frees what it holds. */
  dispose(): void;
}

/** Draws a three.js scene together with the splat models in it. */
export class SplatRenderer {
  /** `renderer.init()` must have finished, on the WebGPU back end. */
  constructor(renderer: WebGPURenderer);
  /** Multiplies every Gaussian's size. */
  splatScale: number;
  /** Leaves out the harmonics above it. */
  shDegree: number;
  /** How many Gaussians streamed scenes draw between them. It is adjusted to hold `frameRate`,
   * unless that is 0. */
  readonly budget: { gaussians: number; frameRate: number };
  /** Reads PLY, compressed PLY, .splat, .ksplat, SPZ, SOG, .skz, or an .onnx generator. The URL of a
   * lod-meta.json is streamed, and resolves once its coarsest level has arrived. */
  load(file: string | URL | File, options?: LoadOptions): Promise<SplatModel>;
  /** Call it in place of `renderer.render`. */
  render(scene: Object3D, camera: Camera): void;
  dispose(): void;
}
