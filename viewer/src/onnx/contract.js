// Visionary's contract for Gaussian generators, as docs/formats/onnx.md states it.

/** @import { Graph } from "./runtime.js" */
import { InputError } from "../core/errors.js";
import { describe } from "./runtime.js";

/** "proj" comes first, so that `projection_matrix` is not taken for the view. */
const INPUTS = /** @type {const} */ ([
  ["projection", /proj/i, [4, 4]],
  ["camera", /camera|view|matrix/i, [4, 4]],
  ["time", /time|^t$/i, [1]],
]);
const SH_WIDTHS = [3, 12, 27, 48];

/** @param {Graph} graph */
export function checkInputs(graph) {
  return graph.inputs.map((input) => {
    const [role, , usual] = INPUTS.find(([, pattern]) => pattern.test(input.name)) ?? [];
    if (!role || !usual) {
      const remedy = "Name its inputs camera, proj or time, or make this one a constant";
      throw new InputError(
        graph.name,
        `has an input "${input.name}", which the viewer cannot fill`,
        remedy,
      );
    }
    const dims = input.shape.every(Number.isInteger) ? input.shape.map(Number) : [...usual];
    if (input.type !== "float32" || product(dims) !== product(usual)) {
      throw mismatch(graph, `input "${input.name}"`, input, `float32 [${usual.join(", ")}]`);
    }
    return { name: input.name, role, dims };
  });
}

/** @param {Graph} graph */
export function checkOutputs(graph) {
  const gaussians = graph.outputs.find(({ name }) => /^gauss/i.test(name));
  const colors = graph.outputs.find(
    (output) => output !== gaussians && /color|sh|rgb/i.test(output.name),
  );
  const live = graph.outputs.find(({ name }) => name === "num_points");
  if (!gaussians || !colors) {
    const cause = `has the outputs ${graph.outputs.map(({ name }) => name).join(", ")}`;
    const remedy =
      "A generator needs `gaussian_f16` and `color_sh` or `color_rgb`; an image pass, one image in and out";
    throw new InputError(graph.name, cause, remedy);
  }
  const { type, shape } = gaussians;
  const count = Number(shape[0]);
  if (
    !["float16", "float32"].includes(type) ||
    shape.length !== 2 ||
    shape[1] !== 10 ||
    !(count > 0)
  ) {
    throw mismatch(
      graph,
      `output "${gaussians.name}"`,
      gaussians,
      "float16 or float32 [N, 10], with N fixed",
    );
  }
  const width = Number(colors.shape[1]);
  const isHarmonic = /sh/i.test(colors.name) || (!/rgb/i.test(colors.name) && width > 4);
  const widths = isHarmonic ? SH_WIDTHS : [3, 4];
  if (
    colors.type !== type ||
    colors.shape.length !== 2 ||
    colors.shape[0] !== count ||
    !widths.includes(width)
  ) {
    throw mismatch(
      graph,
      `output "${colors.name}"`,
      colors,
      `${type} [${count}, ${widths.join(" or ")}]`,
    );
  }
  if (live && (live.type !== "int32" || product(live.shape.map(Number)) > 1)) {
    throw mismatch(graph, 'output "num_points"', live, "int32 [1]");
  }
  return {
    names: [gaussians.name, colors.name, ...(live ? [live.name] : [])],
    count,
    isHalf: type === "float16",
    colorWidth: width,
    degree: isHarmonic ? SH_WIDTHS.indexOf(width) : null,
  };
}

/** @param {Graph} graph @param {string} which @param {Parameters<typeof describe>[0]} value @param {string} wanted */
export function mismatch(graph, which, value, wanted) {
  return new InputError(graph.name, `its ${which} is ${describe(value)}`, `Make it ${wanted}`);
}

/** @param {readonly number[]} numbers */
const product = (numbers) => numbers.reduce((result, number) => result * number, 1);
