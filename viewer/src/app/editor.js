// The buttons for cleaning a model, which show once Edit is pressed or one of their keys is.

/** @import { App } from "./main.js" */
import { invert } from "../core/algebra.js";
import { SELECTED } from "../core/packed.js";
import { isStreamed } from "../formats/lod-meta.js";
import { control, counted, element, onClick, setPressed } from "./dom.js";
import { showNote } from "./notices.js";

const SHAPES = /** @type {const} */ (["rectangle", "lasso", "brush"]);

/** @param {App} app */
export function connectEditor(app) {
  const { stage, controls, navigation, edits, saving, select, crop } = app;
  /** @param {boolean} isEditing */
  const edit = (isEditing) => {
    document.body.classList.toggle("is-editing", isEditing);
    setPressed(element("edit"), isEditing);
  };
  /** @param {App["select"] | App["crop"] | null} tool */
  const use = (tool) => {
    edit(true);
    navigation.leaveCamera();
    controls.use(tool);
  };
  onClick({
    edit() {
      const isEditing = !document.body.classList.contains("is-editing");
      if (!isEditing) edits.clearSelection();
      use(null);
      edit(isEditing);
      for (const { file } of stage.scene.items)
        if (isEditing && isStreamed(file.name))
          showNote(`${file.name} is streamed. Edit the model that it was exported from.`);
    },
    crop: () => use(controls.tool === crop ? null : crop),
    "reset-crop"() {
      crop.reset();
      use(crop);
    },
    "apply-crop"() {
      if (edits.crop(invert(crop.matrix))) use(null);
      else showNote("Nothing is inside the box, so nothing was deleted. Move it, or press Reset.");
    },
    "select-less"() {
      select.isRemoving = !select.isRemoving;
      stage.changed();
    },
    invert: () => edits.invertSelection(),
    deselect: () => edits.clearSelection(),
    delete: () => edits.deleteSelection(),
    undo: () => edits.undo(),
    redo: () => edits.redo(),
    save: () => saving.save(),
  });
  for (const shape of SHAPES) {
    element(shape).onclick = () => {
      const isInUse = controls.tool === select && select.shape === shape;
      select.shape = shape;
      use(isInUse ? null : select);
    };
  }
  control("brush-size").oninput = () => {
    select.brushSize = control("brush-size").valueAsNumber;
  };
  control("crop-turn").oninput = () => {
    crop.turn = control("crop-turn").valueAsNumber;
    crop.preview();
  };
  stage.addEventListener("change", () => refresh(app));
}

/** @param {App} app */
function refresh({ stage, controls, edits, select, crop }) {
  const { tool } = controls;
  const visible = stage.scene.stored.filter(({ visible }) => visible);
  const selected = visible.reduce((sum, layer) => sum + edits.count(layer, SELECTED), 0);
  setPressed(element("crop"), tool === crop);
  setPressed(element("select-less"), select.isRemoving);
  for (const shape of SHAPES) setPressed(element(shape), tool === select && select.shape === shape);
  // What was done to a preview would go with it.
  const isArriving = stage.scene.items.some(({ isPreview }) => isPreview);
  for (const id of [...SHAPES, "crop", "save"])
    control(id).disabled = !visible.length || isArriving;
  for (const id of ["delete", "deselect"]) control(id).disabled = !selected;
  control("undo").disabled = !edits.done.length;
  control("redo").disabled = !edits.undone.length;
  control("crop-turn").valueAsNumber = crop.turn;
  element("select-options").hidden = tool ? tool !== select : !selected;
  element("select-less").hidden = tool !== select;
  element("brush-option").hidden = tool !== select || select.shape !== "brush";
  const keys = matchMedia("(pointer: coarse)").matches ? "" : " Shift adds, Ctrl removes.";
  element("selected").textContent = selected
    ? `${counted(selected, "Gaussian")} selected`
    : `Drag to select.${keys}`;
  element("crop-options").hidden = tool !== crop;
}
