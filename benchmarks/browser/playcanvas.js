// A streamed scene in the PlayCanvas engine, as its own examples open one.

import * as pc from "./playcanvas.mjs";

/** The picture once all that the view needs has arrived. `pose` is a column-major camera-to-file
 * matrix in OpenGL's axes, and `fieldOfView` is vertical, in degrees. */
export async function draw({ url, pose, fieldOfView, width, height, near, budget, background }) {
  const canvas = document.body.appendChild(document.createElement("canvas"));
  const graphicsDeviceOptions = { antialias: false, preserveDrawingBuffer: true };
  const app = new pc.Application(canvas, { graphicsDeviceOptions });
  app.setCanvasResolution(pc.RESOLUTION_FIXED, width, height);
  app.scene.gsplat.splatBudget = budget;
  const asset = new pc.Asset("scene", "gsplat", { url });
  app.assets.add(asset);
  await new Promise((resolve, reject) => {
    asset.once("load", resolve);
    asset.once("error", reject);
    app.assets.load(asset);
  });
  const [model, camera] = [new pc.Entity(), new pc.Entity()];
  model.addComponent("gsplat", { asset, unified: true });
  const lens = { fov: fieldOfView, nearClip: near, farClip: 1e5 * near };
  camera.addComponent("camera", { clearColor: new pc.Color(...background), ...lens });
  const matrix = new pc.Mat4().set(pose);
  camera.setPosition(matrix.getTranslation());
  camera.setRotation(new pc.Quat().setFromMat4(matrix));
  for (const entity of [model, camera]) app.root.addChild(entity);

  app.start();
  let settled = 0;
  await new Promise((resolve) =>
    app.systems.gsplat.on("frame:ready", (_camera, _layer, isReady, loading) => {
      settled = isReady && !loading && app.stats.frame.gsplats ? settled + 1 : 0;
      if (settled === 5) app.once("frameend", resolve);
    }),
  );
  const result = { picture: canvas.toDataURL(), drawn: app.stats.frame.gsplats };
  app.destroy();
  return result;
}
