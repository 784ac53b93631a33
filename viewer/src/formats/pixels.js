// An image's exact bytes. A 2D canvas would premultiply them and lose RGB under a low alpha, so
// they go through a WebGL texture.

/** @type {WebGL2RenderingContext | null} */
let context = null;

/** @param {string} name @param {Blob} blob */
export async function decodePixels(name, blob) {
  /** @type {ImageBitmapOptions} */
  const untouched = { premultiplyAlpha: "none", colorSpaceConversion: "none" };
  const bitmap = await createImageBitmap(blob, untouched).catch(() => {
    throw new Error(`${name} is not an image`);
  });
  if (!context || context.isContextLost()) context = new OffscreenCanvas(1, 1).getContext("webgl2");
  const gl = context;
  if (!gl) throw new Error("this browser cannot decode its images without WebGL2");
  const { width, height } = bitmap;
  const [texture, framebuffer] = [gl.createTexture(), gl.createFramebuffer()];
  gl.bindTexture(gl.TEXTURE_2D, texture);
  gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE, bitmap);
  gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
  gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, texture, 0);
  const bytes = new Uint8Array(4 * width * height);
  gl.readPixels(0, 0, width, height, gl.RGBA, gl.UNSIGNED_BYTE, bytes);
  gl.deleteFramebuffer(framebuffer);
  gl.deleteTexture(texture);
  bitmap.close();
  if (gl.getError()) throw new Error(`${name} is too large for this GPU`);
  return { width, bytes };
}
