/** @import { Progress } from "../loading/files.js" */
import { messageOf } from "../core/errors.js";
import { element, fromTemplate } from "./dom.js";

const NOTE_MILLISECONDS = 6000;

/** Stays until it is dismissed. @param {unknown} error */
export function showError(error) {
  const { root, part } = fromTemplate("notice");
  // What stands between backticks is a command.
  const pieces = messageOf(error).split("`");
  part("text").append(
    ...pieces.map((text, index) =>
      index % 2 ? Object.assign(document.createElement("code"), { textContent: text }) : text,
    ),
  );
  part("dismiss").onclick = () => root.remove();
  element("notices").append(root);
}

/** Goes by itself. @param {string} text */
export function showNote(text) {
  const { root } = fromTemplate("note");
  root.textContent = text;
  element("notices").append(root);
  setTimeout(() => root.remove(), NOTE_MILLISECONDS);
}

/** @param {string} text @param {string} what Such as "the link". */
export async function copy(text, what) {
  // Only a secure page may write to the clipboard.
  if (!navigator.clipboard) return void prompt(`Copy ${what}`, text);
  await navigator.clipboard.writeText(text);
  showNote(`Copied ${what}.`);
}

/** Runs a task under a progress bar, and shows what goes wrong.
 * @param {string} name @param {(progress: Progress) => Promise<void>} task */
export async function withProgress(name, task) {
  const { root, part } = fromTemplate("job");
  /** @type {Progress} */
  const progress = (stage, fraction) => {
    part("text").textContent = `${stage} ${name}`;
    part("bar").setAttribute("value", String(fraction));
  };
  progress("Opening", 0);
  element("jobs").append(root);
  await task(progress).catch(showError);
  root.remove();
}
