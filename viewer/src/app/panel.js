// The side panel: what is open, the training cameras and the display settings.

/** @import { App } from "./main.js" */
/** @import { Item } from "./scene.js" */
import { clamp, scale } from "../core/algebra.js";
import { Layer, StoredLayer } from "../core/layer.js";
import { DELETED } from "../core/packed.js";
import { control, counted, element, fromHtml, fromTemplate, setPressed } from "./dom.js";

/** Adds a section, above the display settings. @param {string} heading @param {string} markup */
export function addSection(heading, markup) {
  const section = fromHtml(`<section><h2>${heading}</h2>${markup}</section>`);
  element("display").before(section);
  return section;
}

/** @param {App} app */
export function connectPanel(app) {
  const { stage } = app;
  /** @param {boolean} isOpen */
  const show = (isOpen) => {
    element("panel").hidden = !isOpen;
    setPressed(element("toggle-panel"), isOpen);
  };
  show(innerWidth >= 900);
  element("toggle-panel").onclick = () => show(Boolean(element("panel").hidden));
  connectCameras(app);
  connectDisplay(app);

  /** @type {Map<Item, ReturnType<typeof rowOf>>} */
  const rows = new Map();
  stage.addEventListener("change", () => {
    for (const [item, { root }] of rows) {
      if (stage.scene.items.includes(item)) continue;
      root.remove();
      rows.delete(item);
    }
    for (const item of stage.scene.items) {
      const row = rows.get(item) ?? rowOf(app, item);
      if (!rows.has(item)) element("items").append(row.root);
      rows.set(item, row);
      row.refresh();
    }
    const total = stage.scene.layers.reduce(
      (sum, layer) => sum + (layer.visible ? remaining(app, layer) : 0),
      0,
    );
    element("count").textContent = counted(total, "Gaussian");
    element("empty").hidden = stage.scene.items.length > 0;
  });

  element("backend").textContent = stage.renderer.name;
  let [milliseconds, written] = [0, -Infinity];
  stage.addEventListener("paced", () => {
    milliseconds +=
      (stage.frameMilliseconds - milliseconds) * (performance.now() - written > 500 ? 1 : 0.2);
    if (performance.now() - written < 250) return;
    written = performance.now();
    element("fps").textContent = `${(1000 / milliseconds).toFixed(milliseconds > 100 ? 1 : 0)} FPS`;
  });
}

/** @param {App} app @param {Layer} layer */
function remaining({ edits }, layer) {
  if (!(layer instanceof StoredLayer && edits.count(layer, DELETED))) return layer.count;
  return layer.states.subarray(0, layer.count).filter((state) => state !== DELETED).length;
}

/** @param {App} app @param {Item} item */
function rowOf(app, item) {
  const { stage, navigation, library } = app;
  const { rig } = stage;
  const { content, body } = item;
  const { root, part } = fromTemplate("item");
  const fields = [...root.querySelectorAll("input")];
  part("name").textContent = part("name").title = item.file.name;
  part("placement").hidden = !body;
  part("close").onclick = () => library.close(item);
  part("visible").onclick = () => {
    content.visible = !content.visible;
    stage.changed();
  };
  part("frame").onclick = async () => rig.goTo(await navigation.viewOf(item, rig.up));
  part("stand").onclick = async () => {
    await item.standOn(rig.goal.target, rig.up, rig.goal.distance / 10);
    stage.changed();
  };
  const values = () => [...item.position, ...item.angles, item.size];
  for (const [index, field] of fields.entries()) {
    field.oninput = () => {
      const next = values().with(index, field.valueAsNumber);
      if (!next.every(Number.isFinite) || next[6] <= 0) return;
      Object.assign(item, { position: next.slice(0, 3), angles: next.slice(3, 6), size: next[6] });
      item.place();
      stage.invalidate();
    };
  }
  const refresh = () => {
    const corners =
      body && "primitives" in body
        ? body.primitives.reduce((sum, { indices }) => sum + indices.length, 0)
        : 0;
    const mesh = body ? counted(corners / 3, "triangle") : "Image pass";
    part("detail").textContent =
      content instanceof Layer ? counted(remaining(app, content), "Gaussian") : mesh;
    if ("graph" in content && !content.graph.device) part("detail").append(", on the CPU");
    setPressed(part("visible"), content.visible);
    const stride = 10 ** Math.floor(Math.log10(rig.sceneSize / 30));
    for (const [index, value] of values().entries()) {
      fields[index].step = String(index < 3 ? stride : index < 6 ? 5 : 0.1);
      fields[index].valueAsNumber = Number(
        index < 3 ? value.toFixed(clamp(2 - Math.log10(stride), 0, 20)) : value.toPrecision(4),
      );
    }
  };
  return { root, refresh };
}

/** @param {App} app */
function connectCameras({ stage, navigation }) {
  const list = control("camera");
  element("cameras").hidden = !navigation.cameras.length;
  for (const [index, { name }] of navigation.cameras.entries())
    list.append(new Option(name, String(index)));
  list.onchange = () => navigation.jumpTo(Number(list.value));
  element("previous-camera").onclick = () => navigation.stepCamera(-1);
  element("next-camera").onclick = () => navigation.stepCamera(1);
  element("frusta").onchange = () => stage.invalidate();
  stage.addEventListener("change", () => {
    list.value = String(navigation.cameraIndex);
  });
}

/** @param {App} app */
function connectDisplay({ stage, navigation }) {
  const { rig } = stage;
  /** @type {Record<string, (value: string) => void>} */
  const settings = {
    "field-of-view": (value) => rig.change({ fieldOfView: Number(value) }),
    "splat-scale": (value) => Object.assign(stage.style, { splatScale: Number(value) }),
    "sh-degree": (value) => Object.assign(stage.style, { shDegree: Number(value) }),
    resolution: (resolution) => Object.assign(stage, { resolution }),
    background(value) {
      stage.background = [1, 3, 5].map((at) => Number.parseInt(value.slice(at, at + 2), 16) / 255);
    },
    up(value) {
      const axis = [0, 1, 2].map((index) => Number(value[1] === "xyz"[index]));
      rig.goTo({
        ...rig.viewpoint,
        roll: 0,
        up: value ? scale(axis, value[0] === "-" ? -1 : 1) : navigation.home.up,
      });
    },
    "loop-seconds"(value) {
      if (Number(value) > 0) stage.clock.loopSeconds = Number(value);
    },
  };
  for (const [id, apply] of Object.entries(settings)) {
    control(id).oninput = () => {
      apply(control(id).value);
      stage.invalidate();
    };
  }
  stage.addEventListener("frame", () => {
    control("field-of-view").valueAsNumber = rig.goal.fieldOfView;
  });
  stage.addEventListener("change", () => {
    const bytes = stage.background.map((value) => Math.round(255 * clamp(value, 0, 1)));
    control("background").value =
      `#${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
  });
}
