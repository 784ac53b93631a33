// The renderers without the page around them. pages.py calls these functions.

import { multiply } from "./src/core/algebra.js";
import { frameSample, sampleOf } from "./src/core/framing.js";
import { StoredLayer } from "./src/core/layer.js";
import { GlRenderer } from "./src/gl/renderer.js";
import { readBuffer, requestDevice, submit } from "./src/gpu/device.js";
import { GpuRenderer } from "./src/gpu/renderer.js";
import { RadixSort } from "./src/gpu/sort.js";
import { ask } from "./src/loading/client.js";
import { refer } from "./src/loading/files.js";
import { spawnWorker } from "./src/loading/spawn.js";
import { openOnnx } from "./src/onnx/open.js";
import { servedRuntime } from "./src/app/served-runtime.js";

const worker = spawnWorker();
const opened = new Map();
const renderers = new Map();

async function rendererOf(name, limit) {
  const key = `${name} ${limit}`;
  if (renderers.has(key)) return renderers.get(key);
  const canvas = document.createElement("canvas");
  const device = name === "webgl" ? null : await requestDevice();
  if (limit) {
    const { maxBufferSize, maxTextureDimension2D } = device.limits;
    const limits = { maxBufferSize, maxTextureDimension2D, maxStorageBuffersPerShaderStage: 8 };
    Object.defineProperty(device, "limits", {
      value: { ...limits, maxStorageBufferBindingSize: limit },
    });
    const create = device.createBuffer.bind(device);
    device.createBuffer = (wanted) => {
      if (wanted.usage & GPUBufferUsage.STORAGE && wanted.size > limit)
        throw new Error("over the limit");
      return create(wanted);
    };
  }
  const renderer = device
    ? new GpuRenderer(device, canvas)
    : new GlRenderer(canvas.getContext("webgl2"));
  renderers.set(key, { renderer, canvas });
  return { renderer, canvas };
}

async function read(url) {
  const file = refer(url);
  if (/\.gl(b|tf)$/.test(url)) return ask(worker, "mesh", { file });
  if (!url.endsWith(".onnx"))
    return new StoredLayer(file.name, await ask(worker, "load", { file }));
  const { device } = (await rendererOf("webgpu")).renderer;
  return openOnnx(
    await servedRuntime(file.name),
    device,
    file.name,
    await (await fetch(url)).blob(),
  );
}

export async function draw({
  urls,
  view,
  background,
  renderer: name = "webgpu",
  limit,
  style,
  time = 0,
  count,
  keep,
  matrix,
}) {
  const { renderer, canvas } = await rendererOf(name, limit);
  for (const url of urls) if (!opened.has(url)) opened.set(url, await read(url));
  const items = urls.map((url) => opened.get(url));
  if (count) items[0].count = count;
  if (keep) items[0].keep(keep);
  if (matrix) items[0].matrix = multiply(matrix, items[0].matrix);
  const layers = items.filter((item) => item.packed);
  for (const layer of layers) if (layer.packed.motion) layer.time = time;
  for (const layer of layers) await layer.update?.(view, time);
  const meshes = items.filter((item) => item.primitives);
  const imagePass = items.find((item) => item.presenter);
  await renderer.draw({ view, layers, meshes, imagePass, background, style, exact: true });
  return canvas.toDataURL();
}

export const runsOnGpu = (url) => Boolean(opened.get(url).graph.device);

export const errorOf = (url) =>
  read(url).then(
    () => null,
    (error) => `${error.name} ${error.message}`,
  );

export const frame = async (url) => frameSample(sampleOf((await read(url)).packed));

export async function save({ url, count }) {
  const changes = { format: "ply", keep: new Uint8Array(count).fill(1), comments: [] };
  const blob = await ask(worker, "save", { file: refer(url), changes });
  return new Uint8Array(await blob.arrayBuffer()).toBase64();
}

export async function sort(url) {
  const { device } = (await rendererOf("webgpu")).renderer;
  const keys = new Uint32Array(await (await fetch(url)).arrayBuffer());
  const radix = new RadixSort(device);
  radix.resize(keys.length);
  device.queue.writeBuffer(radix.keys, 0, keys);
  submit(device, (encoder) => {
    const pass = encoder.beginComputePass();
    radix.encode(pass, keys.length);
    pass.end();
  });
  const count = new Uint32Array(await readBuffer(device, radix.summary))[5];
  return new Uint8Array(await readBuffer(device, radix.order), 0, 4 * count).toBase64();
}
