// How much of the elastic models is drawn: by the slider, or as much as holds a frame rate.

/** @import { Settings } from "./settings.js" */
/** @import { Stage } from "./stage.js" */
import { Governor } from "../core/governor.js";
import { control, element } from "./dom.js";

/** @param {Stage} stage @param {Settings} settings */
export function connectSize(stage, settings) {
  const [slider, rate] = [control("keep"), control("hold-rate")];
  const governor = new Governor();
  let share = 1;
  /** @param {number} wanted */
  const choose = (wanted) => {
    if (wanted === share) return;
    share = wanted;
    stage.changed();
  };
  slider.oninput = () => {
    rate.value = "";
    choose(10 ** slider.valueAsNumber);
  };
  // What the frame rate chose suits only this device.
  settings.addField("keep", () => (rate.value ? "0" : slider.value));
  settings.addField("hold-rate");
  stage.addEventListener("paced", () => {
    if (rate.value && !element("size").hidden)
      choose(governor.next(share, stage.frameMilliseconds, Number(rate.value)));
  });
  stage.addEventListener("change", () => {
    for (const layer of stage.scene.stored) layer.keep(share);
    element("size").hidden = !stage.scene.stored.some(({ resizer }) => resizer);
    if (element("size").hidden) share = 1;
    slider.valueAsNumber = Math.log10(share);
    element("kept").textContent = `${Number((100 * share).toPrecision(share < 0.1 ? 2 : 3))}%`;
  });
}
