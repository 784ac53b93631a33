// The levels of an elastic model, from the tensors that docs/formats/methods.md describes.

/** @import { Level } from "../core/elastic.js" */
/** @import { Table } from "./table.js" */
import { WIDTH } from "../core/elastic.js";

/** @param {Table} table @returns {Level[] | undefined} */
export function levelsOf({ tensors = {}, count, fullCount = count }) {
  const steps = tensors["elastic.steps"];
  if (!steps) return undefined;
  let upper = fullCount;
  return Array.from({ length: steps.shape[0] }, (_, level) => {
    const [positions, others] = ["positions", "values"].map(
      (k) => tensors[`elastic.${level}.${k}`],
    );
    const length = others?.shape[0];
    const fits = length <= upper && others.shape[1] === WIDTH - 3 && steps.shape[1] === WIDTH;
    if (!fits || positions?.values.length !== 3 * length) throw new Error("its levels do not fit");
    const own = steps.values.subarray(level * WIDTH);
    const changes = new Float32Array(Math.min(length, count) * WIDTH);
    for (let row = 0, at = 0; at < changes.length; row++) {
      for (let k = 0; k < 3; k++) changes[at++] = own[k] * positions.values[3 * row + k];
      for (let k = 3; k < WIDTH; k++)
        changes[at++] = own[k] * others.values[(WIDTH - 3) * row + k - 3];
    }
    const made = { upper, length, changes };
    upper = length;
    return made;
  });
}
