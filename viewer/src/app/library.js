// Opening files.

/** @import { FileRef } from "../loading/files.js" */
/** @import { App } from "./main.js" */
/** @import { Item } from "./scene.js" */
import { StoredLayer } from "../core/layer.js";
import { control, setTitle, stemOf } from "./dom.js";
import { detach } from "./dropped.js";
import { isNear } from "./navigation.js";
import { showNote, withProgress } from "./notices.js";

export class Library {
  /** Whether the view and the background were given, and need not come from the first item. */
  given = { view: false, background: false };

  /** @param {Pick<App, "stage" | "navigation" | "link">} app */
  constructor({ stage, navigation, link }) {
    this.stage = stage;
    this.navigation = navigation;
    this.link = link;
  }

  /** @param {FileRef[]} files @param {boolean} isDropped Otherwise the page came with them. */
  async open(files, isDropped = false) {
    for (const file of files) {
      /** @type {Item | undefined} */
      let shown;
      const show = async (/** @type {Item} */ item) => {
        if (shown) this.#replace(shown, item);
        else await this.#add(item, isDropped);
        shown = item;
        this.stage.changed();
      };
      await withProgress(file.name, async (progress) => {
        await detach(file);
        await show(await this.stage.scene.read(file, progress, show));
      });
    }
  }

  /** @param {Item} item @param {boolean} isDropped */
  async #add(item, isDropped) {
    const { stage } = this;
    const isFirst = () => !stage.scene.items.some(({ body }) => body);
    // Waited for here, so that of two files that arrive together only one is the first.
    if (item.body && (isDropped || (isFirst() && !this.given.view))) await item.framing();
    const opensScene = item.body && isFirst();
    stage.scene.items.push(item);
    const seconds = item.content instanceof StoredLayer && item.content.packed.motion?.seconds;
    if (seconds && seconds > 0) {
      stage.clock.loopSeconds = control("loop-seconds").valueAsNumber = Number(
        seconds.toPrecision(3),
      );
    }
    if (opensScene) await this.#begin(item, isDropped);
    else if (item.body && isDropped) await this.#bringIntoView(item);
  }

  /** A dropped file takes nothing over from what was open before. @param {Item} item @param {boolean} isDropped */
  async #begin(item, isDropped) {
    const { stage, navigation, link } = this;
    if (isDropped) {
      this.given = { view: false, background: false };
      navigation.cameras = [];
      setTitle(stemOf(item.file.name));
    }
    if (!this.given.view) navigation.startAt(await navigation.viewOf(item));
    if (!this.given.background && item.body && "packed" in item.body)
      stage.background = item.body.packed.background;
    link.isFor(isDropped ? item.file.name : "");
    link.followView();
    if (isDropped) link.start();
  }

  /** @param {Item} item */
  async #bringIntoView(item) {
    const { rig } = this.stage;
    const { up, isUpKnown } = await item.framing();
    if (isUpKnown && !isNear(up, rig.up)) {
      await item.standUp(rig.up);
      showNote(`Turned ${item.file.name} upright. Edit has its placement in the side panel.`);
    }
    rig.goTo(await this.navigation.viewOf(item, rig.up));
  }

  /** More of a model takes the place of its preview. @param {Item} before @param {Item} item */
  #replace(before, item) {
    const { scene } = this.stage;
    item.placement = before.placement;
    item.content.visible = before.content.visible;
    scene.items = scene.items.map((other) => (other === before ? item : other));
  }
}
