/** @param {string} id */
export const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** A button, an input or a select. @param {string} id */
export const control = (id) => /** @type {HTMLInputElement} */ (element(id));

/** A copy of a template's content. @param {string} id */
export function fromTemplate(id) {
  const { content } = /** @type {HTMLTemplateElement} */ (element(id));
  const root = /** @type {HTMLElement} */ (content.firstElementChild?.cloneNode(true));
  const part = (/** @type {string} */ name) =>
    /** @type {HTMLElement} */ (root.querySelector(`.${name}`));
  return { root, part };
}

/** The markup must be ours: users' text goes in through `textContent`. @param {string} markup */
export const fromHtml = (markup) =>
  /** @type {HTMLElement} */ (
    document.createRange().createContextualFragment(markup).firstElementChild
  );

/** What each button does, by its id. @param {Record<string, () => unknown>} actions */
export function onClick(actions) {
  for (const [id, action] of Object.entries(actions)) element(id).onclick = async () => action();
}

/** @param {HTMLElement} button @param {boolean} isPressed */
export function setPressed(button, isPressed) {
  button.setAttribute("aria-pressed", String(isPressed));
}

/** Whether a key belongs to the field that has the focus. @param {KeyboardEvent} event */
export function isTyping({ target, key }) {
  if (!(target instanceof HTMLElement)) return false;
  const field = key.startsWith("Arrow") ? "input[type=range], select, " : "";
  return target.matches(`${field}input[type=number], input[type=text], textarea`);
}

/** @param {Blob} blob @param {string} name */
export function saveAs(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {number} count @param {string} noun */
export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @param {string} title */
export function setTitle(title) {
  element("title").textContent = control("page-title").value = title;
  document.title = title || "splatkit";
}

/** A folder's model goes by the folder's name. @param {string} name */
export const stemOf = (name) =>
  name
    .replace(/\/((lod-)?meta\.json|scene\.ply)$|(\.compressed)?\.[^./]*$/i, "")
    .replace(/.*\//, "");
