/** @import { Material as Described, Texture } from "@gltf-transform/core" */

/**
 * @typedef {object} Material
 * @property {number[]} color Linear RGBA.
 * @property {number[]} emission
 * @property {number} cutoff Fragments with less alpha are left out.
 * @property {boolean} lit
 * @property {ImageBitmap[]} levels The base colour's image and its mipmaps.
 * @property {GPUSamplerDescriptor} sampler
 * @property {number} uvSet
 */

/** @type {Record<number, GPUAddressMode>} */
const WRAPS = { 33071: "clamp-to-edge", 33648: "mirror-repeat" };
const NEAREST = 9728;
const LARGEST_SIDE = 8192;

/** Reads materials, decoding each image once. @param {Described[]} unlit */
export function materialReader(unlit) {
  /** @type {Map<Texture | null | undefined, ImageBitmap[]>} */
  const images = new Map();
  /** @param {Described | null} material @returns {Promise<Material>} */
  return async (material) => {
    const [texture, info] = [material?.getBaseColorTexture(), material?.getBaseColorTextureInfo()];
    const image = /** @type {Uint8Array<ArrayBuffer> | undefined} */ (texture?.getImage());
    const white = new ImageData(new Uint8ClampedArray(4).fill(255), 1, 1);
    const levels = images.get(texture) ?? (await mipmaps(image ? new Blob([image]) : white));
    images.set(texture, levels);
    const cutoffs = { OPAQUE: -1, MASK: material?.getAlphaCutoff() ?? 0.5, BLEND: 0.1 };
    return {
      color: material?.getBaseColorFactor() ?? [1, 1, 1, 1],
      emission: (!material?.getEmissiveTexture() && material?.getEmissiveFactor()) || [0, 0, 0],
      cutoff: cutoffs[material?.getAlphaMode() ?? "OPAQUE"],
      lit: !unlit.some((each) => each === material),
      levels,
      sampler: {
        addressModeU: WRAPS[info?.getWrapS() ?? 0] ?? "repeat",
        addressModeV: WRAPS[info?.getWrapT() ?? 0] ?? "repeat",
        magFilter: info?.getMagFilter() === NEAREST ? "nearest" : "linear",
        minFilter: "linear",
        mipmapFilter: "linear",
      },
      uvSet: info?.getTexCoord() ?? 0,
    };
  };
}

/** @param {Blob | ImageData} image */
async function mipmaps(image) {
  /** @type {ImageBitmapOptions} */
  const options = {
    premultiplyAlpha: "none",
    colorSpaceConversion: "none",
    resizeQuality: "medium",
  };
  let level = await createImageBitmap(image, options);
  const levels = [level];
  while (level.width > 1 || level.height > 1) {
    const [resizeWidth, resizeHeight] = [level.width >> 1 || 1, level.height >> 1 || 1];
    level = await createImageBitmap(level, { ...options, resizeWidth, resizeHeight });
    levels.push(level);
  }
  return levels.filter(({ width, height }) => Math.max(width, height) <= LARGEST_SIDE);
}
