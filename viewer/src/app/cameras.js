// The training cameras: their list in the panel, and their outlines in the scene.

/** @import { View } from "../core/view.js" */
/** @import { App } from "./main.js" */
/** @import { TrainingCamera } from "./manifest.js" */
import { add, cross, transform } from "../core/algebra.js";
import { control, element, onClick } from "./dom.js";
import { ACCENT, addLine } from "./overlay.js";

const TRAINED_COLOR = "#7cc4ffcc";

/** @param {App} app */
export function connectCameras({ stage, navigation, painters }) {
  const list = control("camera");
  for (const [index, { name, isHeldOut }] of navigation.cameras.entries())
    list.append(new Option(isHeldOut ? `${name} (held out)` : name, String(index)));
  element("held-out-key").hidden = !navigation.cameras.some(({ isHeldOut }) => isHeldOut);
  list.onchange = () => navigation.jumpTo(Number(list.value));
  onClick({
    "previous-camera": () => navigation.stepCamera(-1),
    "next-camera": () => navigation.stepCamera(1),
  });

  /** @param {CanvasRenderingContext2D} context */
  const paint = (context) => {
    for (const isHeldOut of [false, true]) {
      context.beginPath();
      for (const camera of navigation.cameras)
        if (Boolean(camera.isHeldOut) === isHeldOut)
          addOutline(context, stage.view, camera, 0.04 * stage.rig.sceneSize);
      context.strokeStyle = isHeldOut ? ACCENT : TRAINED_COLOR;
      context.stroke();
    }
  };
  element("frusta").onchange = () => {
    if (control("frusta").checked) painters.add(paint);
    else painters.delete(paint);
    stage.invalidate();
  };
  stage.addEventListener("change", () => {
    element("cameras").hidden = !navigation.cameras.length;
    list.value = String(navigation.cameraIndex);
  });
}

/** @param {CanvasRenderingContext2D} context @param {View} view @param {TrainingCamera} camera @param {number} size */
function addOutline(context, view, { position, right, forward, halfWidth, halfHeight }, size) {
  if (Math.hypot(...transform(view.worldToCamera, position)) < 3 * size) return;
  const middle = add(position, forward, size);
  const corners = [
    [-1, -1],
    [1, -1],
    [1, 1],
    [-1, 1],
  ].map(([x, y]) =>
    add(add(middle, right, x * size * halfWidth), cross(forward, right), y * size * halfHeight),
  );
  for (const [index, corner] of corners.entries()) {
    addLine(context, view, position, corner);
    addLine(context, view, corner, corners[(index + 1) % 4]);
  }
}
