// The side panel: what is open, and the display settings.

/** @import { App } from "./main.js" */
/** @import { Item } from "./scene.js" */
import { clamp } from "../core/algebra.js";
import { Layer, StoredLayer } from "../core/layer.js";
import { DELETED } from "../core/packed.js";
import { StreamedLayer } from "../stream/layer.js";
import { control, counted, element, fromHtml, fromTemplate, setPressed } from "./dom.js";
import { AXES, isSameWay } from "./navigation.js";
import { numbersIn } from "./settings.js";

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
  show(false);
  element("toggle-panel").onclick = () => show(Boolean(element("panel").hidden));
  keepPlacements(app);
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
    if (stage.frameMilliseconds < 1) return; // Two frames were reported done together.
    milliseconds +=
      (stage.frameMilliseconds - milliseconds) * (performance.now() - written > 500 ? 1 : 0.2);
    if (performance.now() - written < 250) return;
    written = performance.now();
    element("fps").textContent = `${(1000 / milliseconds).toFixed(milliseconds > 100 ? 1 : 0)} FPS`;
  });
}

/** @param {App} app @param {Layer} layer */
const remaining = ({ edits }, layer) =>
  layer.count - (layer instanceof StoredLayer ? edits.count(layer, DELETED) : 0);

/** @param {App} app @param {Item} item */
function rowOf(app, item) {
  const { stage, navigation, saving } = app;
  const { rig } = stage;
  const { content, body } = item;
  const { root, part } = fromTemplate("item");
  const fields = [...root.querySelectorAll("input")];
  part("name").textContent = part("name").title = item.file.name;
  part("placement").hidden = !body;
  part("close").onclick = () => saving.close(item);
  part("visible").onclick = () => {
    content.visible = !content.visible;
    stage.changed();
  };
  part("frame").onclick = async () => rig.goTo(await navigation.viewOf(item, rig.up));
  part("stand").onclick = async () => {
    await item.standOn(rig.goal.target, rig.up, rig.goal.distance / 10);
    stage.changed();
  };
  for (const [index, field] of fields.entries()) {
    field.oninput = () => {
      const next = item.placement.with(index, field.valueAsNumber);
      if (!next.every(Number.isFinite) || next[6] <= 0) return;
      item.placement = next;
      stage.invalidate();
    };
    field.onchange = () => stage.changed();
  }
  const refresh = () => {
    const corners =
      body && "primitives" in body
        ? body.primitives.reduce((sum, { indices }) => sum + indices.length, 0)
        : 0;
    const mesh = body ? counted(corners / 3, "triangle") : "Image pass";
    part("detail").textContent =
      content instanceof Layer ? counted(remaining(app, content), "Gaussian") : mesh;
    if (content instanceof StreamedLayer)
      part("detail").append(` of ${content.fullCount.toLocaleString("en")}`);
    if ("graph" in content && !content.graph.device) part("detail").append(", on the CPU");
    setPressed(part("visible"), content.visible);
    const stride = 10 ** Math.floor(Math.log10(rig.sceneSize / 30));
    for (const [index, value] of item.placement.entries()) {
      fields[index].step = String(index < 3 ? stride : index < 6 ? 5 : 0.1);
      fields[index].valueAsNumber = Number(
        index < 3 ? value.toFixed(clamp(2 - Math.log10(stride), 0, 20)) : value.toPrecision(4),
      );
    }
  };
  return { root, refresh };
}

/** Where the items stand and which are hidden, in the order in which they were opened. @param {App} app */
function keepPlacements({ stage: { scene }, settings }) {
  settings.add("placements", {
    get() {
      const isMoved = scene.items.some((item) => `${item.placement}` !== `${item.firstPlacement}`);
      return isMoved ? scene.items.map(({ placement }) => placement) : [];
    },
    set(placements) {
      for (const [index, item] of scene.items.entries()) {
        const placement = numbersIn(placements[index] ?? item.firstPlacement, 7);
        if (placement[6] > 0) item.placement = placement;
      }
    },
  });
  settings.add("hidden", {
    get: () => scene.items.flatMap(({ content }, index) => (content.visible ? [] : [index])),
    set(hidden) {
      for (const [index, { content }] of scene.items.entries())
        content.visible = !hidden.includes(index);
    },
  });
}

/** @param {App} app */
function connectDisplay({ stage, navigation, settings }) {
  const { rig } = stage;
  /** @type {Record<string, (value: string) => void>} */
  const fields = {
    "field-of-view": (value) => rig.change({ fieldOfView: Number(value) }),
    "splat-scale": (value) => Object.assign(stage.style, { splatScale: Number(value) }),
    "sh-degree": (value) => Object.assign(stage.style, { shDegree: Number(value || 3) }),
    resolution: (resolution) => Object.assign(stage, { resolution }),
    up: (value) => navigation.setUp(AXES[value] ?? navigation.unturned.up),
    "loop-seconds"(value) {
      if (Number(value) > 0) stage.clock.loopSeconds = Number(value);
    },
  };
  for (const [id, apply] of Object.entries(fields)) {
    control(id).oninput = () => {
      apply(control(id).value);
      stage.invalidate();
    };
  }
  for (const id of ["splat-scale", "sh-degree", "loop-seconds"]) {
    settings.addField(id);
    control(id).onchange = () => stage.changed();
  }
  stage.addEventListener("frame", () => {
    control("field-of-view").valueAsNumber = rig.goal.fieldOfView;
  });
  stage.addEventListener("change", () => {
    control("up").value = Object.keys(AXES).find((name) => isSameWay(AXES[name], rig.up)) ?? "";
  });
}
