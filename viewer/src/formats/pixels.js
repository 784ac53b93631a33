// An image's exact bytes. A 2D canvas would premultiply them and lose RGB under a low alpha, so
// they go through a WebGL texture. WebKit's ImageBitmap loses it too, and only its <img> does not.

import { askThePage, IS_WORKER } from "./favours.js";

/** @typedef {{ width: number, bytes: Uint8Array }} Pixels */

/** A lossless WebP of one faint pixel, and that pixel. */
const PROBE = ["UklGRiIAAABXRUJQVlA4TBUAAAAvAAAAEAdQsya3RiGAAChoYkRE/wMA", "201,102,53,3"];

/** @type {WebGL2RenderingContext | null} */
let context = null;
/** @type {Promise<boolean> | undefined} */
let areBitmapsExact;

/** @param {string} name @param {Blob} blob @returns {Promise<Pixels>} */
export async function decodePixels(name, blob) {
  if (!IS_WORKER) return fromElement(name, blob);
  areBitmapsExact ??= probe().catch(() => false);
  if (await areBitmapsExact) return fromBitmap(name, blob);
  return /** @type {Promise<Pixels>} */ (askThePage("decodePixels", name, blob));
}

async function probe() {
  const image = new Blob([Uint8Array.from(atob(PROBE[0]), (letter) => letter.charCodeAt(0))]);
  return (await fromBitmap("", image)).bytes.join() === PROBE[1];
}

/** @param {string} name @param {Blob} blob */
async function fromBitmap(name, blob) {
  /** @type {ImageBitmapOptions} */
  const untouched = { premultiplyAlpha: "none", colorSpaceConversion: "none" };
  const bitmap = await createImageBitmap(blob, untouched).catch(() => {
    throw new Error(`${name} is not an image`);
  });
  try {
    return throughTexture(name, bitmap);
  } finally {
    bitmap.close();
  }
}

/** @param {string} name @param {Blob} blob */
async function fromElement(name, blob) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
  try {
    await image.decode().catch(() => {
      throw new Error(`${name} is not an image`);
    });
    return throughTexture(name, image);
  } finally {
    URL.revokeObjectURL(image.src);
  }
}

/** @param {string} name @param {ImageBitmap | HTMLImageElement} image */
function throughTexture(name, image) {
  if (!context || context.isContextLost()) {
    context = IS_WORKER
      ? new OffscreenCanvas(1, 1).getContext("webgl2")
      : document.createElement("canvas").getContext("webgl2");
  }
  const gl = context;
  if (!gl) throw new Error("this browser cannot decode its images without WebGL2");
  const { width, height } = image;
  const [texture, framebuffer] = [gl.createTexture(), gl.createFramebuffer()];
  gl.bindTexture(gl.TEXTURE_2D, texture);
  gl.pixelStorei(gl.UNPACK_COLORSPACE_CONVERSION_WEBGL, gl.NONE);
  gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE, image);
  gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
  gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, texture, 0);
  const bytes = new Uint8Array(4 * width * height);
  gl.readPixels(0, 0, width, height, gl.RGBA, gl.UNSIGNED_BYTE, bytes);
  gl.deleteFramebuffer(framebuffer);
  gl.deleteTexture(texture);
  if (gl.getError()) throw new Error(`${name} is too large for this GPU`);
  return { width, bytes };
}
