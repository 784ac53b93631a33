const SMALLER = "For a large model, use the server view or `splatkit export --keep`";

/** Something the user gave cannot be used. The message names the file, the cause and the remedy. */
export class InputError extends Error {
  /** @param {string} subject @param {string} cause @param {string} remedy */
  constructor(subject, cause, remedy) {
    super(`${subject}: ${cause}. ${remedy}.`);
    this.name = "InputError";
    /** @type {[string, string, string]} */
    this.parts = [subject, cause, remedy];
  }
}

/** @param {string} name @param {string} how */
export function damaged(name, how) {
  return new InputError(name, `is damaged (${how})`, "Download or export it again");
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** Whatever went wrong while a file was parsed, as that file's fault.
 * @param {string} name @param {unknown} error */
export function blame(name, error) {
  if (error instanceof InputError) return error;
  if (error instanceof DOMException && /^Not(Found|Readable)Error$/.test(error.name)) {
    const cause = "has been moved or changed since it was dropped";
    return new InputError(name, cause, "Put it back as it was, and try again");
  }
  if (/allocation failed|out of memory/i.test(messageOf(error))) {
    return new InputError(name, "does not fit in the browser's memory", SMALLER);
  }
  return damaged(name, messageOf(error).replace(/\.$/, ""));
}

/** @param {string} name @param {number} count @param {number} capacity */
export function tooMany(name, count, capacity) {
  const [needed, most] = [count, capacity].map((number) => number.toLocaleString("en"));
  const cause = `needs room for ${needed} Gaussians, and this browser has room for ${most}`;
  return new InputError(name, cause, SMALLER);
}

/** @param {string} why */
export function gpuFailed(why) {
  return new InputError("The GPU", `has stopped drawing (${why})`, `Reload the page. ${SMALLER}`);
}
