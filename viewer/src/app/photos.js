// Looking through a photo: it, the render from its camera and their difference, together or in turn.

/** @import { App } from "./main.js" */
/** @import { TrainingCamera } from "./manifest.js" */
import { cross, fromAxes, invert } from "../core/algebra.js";
import { download } from "../loading/files.js";
import { element, onClick, setPressed } from "./dom.js";
import { showError } from "./notices.js";

const PANES = ["photo", "render", "difference"];
/** Differences are shown this many times as bright. */
const GAIN = 4;
const GAP_PIXELS = 8;

/** @param {string} name */
const canvasOf = (name) =>
  /** @type {HTMLCanvasElement} */ (element(`${name}-pane`).querySelector("canvas"));

/** @param {App} app */
export function connectPhotos({ stage, navigation, controls }) {
  const area = element("comparison");
  let shown = "all";
  /** The photo that was last asked for. @type {{ camera: TrainingCamera, picture: Promise<ImageBitmap> } | null} */
  let wanted = null;
  let [isBusy, isStale] = [false, false];
  const present = () =>
    navigation.lookingThrough?.photo && !controls.tool ? navigation.lookingThrough : null;

  /** Of changes that come while one picture is made, only the last gets one. */
  const update = async () => {
    isStale = true;
    if (isBusy) return;
    isBusy = true;
    area.ariaBusy = "true";
    for (let camera = present(); camera && isStale; camera = present()) {
      isStale = false;
      if (wanted?.camera !== camera) wanted = { camera, picture: photoOf(camera) };
      try {
        await compare(stage, camera, await wanted.picture);
        arrange(area);
      } catch (error) {
        wanted = null;
        showError(error);
        navigation.leaveCamera();
      }
    }
    isBusy = false;
    area.ariaBusy = "false";
  };
  const refresh = () => {
    const camera = present();
    area.hidden = element("photo-options").hidden = !camera;
    element("photos").hidden = !navigation.cameras.some(({ photo }) => photo);
    setPressed(element("photos"), Boolean(camera));
    if (!camera) return;
    element("photo-name").textContent = camera.name;
    element("photo-held-out").hidden = !camera.isHeldOut;
    for (const name of PANES) element(`${name}-pane`).hidden = shown !== "all" && shown !== name;
    for (const name of ["all", ...PANES]) setPressed(element(`show-${name}`), shown === name);
    arrange(area);
  };
  /** @param {string} name */
  const show = (name) => {
    shown = name;
    refresh();
  };
  onClick({
    ...Object.fromEntries(["all", ...PANES].map((name) => [`show-${name}`, () => show(name)])),
    "toggle-photo": () => show(shown === "photo" ? "render" : "photo"),
    "previous-photo": () => navigation.stepCamera(-1),
    "next-photo": () => navigation.stepCamera(1),
    photos() {
      if (present()) return navigation.leaveCamera();
      controls.use(null);
      navigation.jumpToNearest();
    },
  });
  stage.addEventListener("change", () => {
    refresh();
    if (present()) update();
  });
  stage.addEventListener("tick", () => !area.hidden && !present() && refresh());
  new ResizeObserver(() => arrange(area)).observe(area);
}

/** @param {TrainingCamera} camera */
async function photoOf({ name, photo }) {
  return createImageBitmap(await download({ name, url: new URL(photo ?? "", location.href).href }));
}

/** @param {App["stage"]} stage @param {TrainingCamera} camera @param {ImageBitmap} photo */
async function compare(stage, { position, right, forward, halfWidth, halfHeight, centre }, photo) {
  const { width, height } = photo;
  const render = await createImageBitmap(
    await stage.screenshot({
      worldToCamera: invert(fromAxes(right, cross(forward, right), forward, position)),
      ...{ fx: width / 2 / halfWidth, fy: height / 2 / halfHeight },
      ...{ cx: width * centre[0], cy: height * centre[1] },
      ...{ width, height, near: stage.view.near },
    }),
  );
  const [, , difference] = [photo, render, photo].map((picture, index) => {
    const canvas = Object.assign(canvasOf(PANES[index]), { width, height });
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    context.drawImage(picture, 0, 0);
    return context;
  });
  difference.globalCompositeOperation = "difference";
  difference.drawImage(render, 0, 0);
  difference.globalCompositeOperation = "lighter";
  for (let gain = 1; gain < GAIN; gain *= 2) difference.drawImage(difference.canvas, 0, 0);
}

/** In as many columns as make the pictures largest. @param {HTMLElement} area */
function arrange(area) {
  const count = PANES.filter((name) => !element(`${name}-pane`).hidden).length;
  const aspect = canvasOf("photo").width / canvasOf("photo").height;
  const widths = [1, 2, 3].map((columns) =>
    Math.min(
      area.clientWidth / columns - GAP_PIXELS,
      aspect * (area.clientHeight / Math.ceil(count / columns) - GAP_PIXELS),
    ),
  );
  area.style.setProperty("--pane", `${Math.floor(Math.max(...widths))}px`);
}
