// What a user adds to a model: its scale and level, marks and viewpoints. None of it moves the
// model, which stays in its capture's coordinates. splatkit/core/survey.py is the other end.

/** @import { Matrix, Vector } from "./algebra.js" */
/** @import { Attributes } from "./packed.js" */
import { invert, multiply, rotation, scaling } from "./algebra.js";

/** @typedef {{ scale: number, rotation: Vector, shift: Vector }} Similarity */
/** @typedef {Similarity & { scaled: boolean, levelled: boolean, on_map: boolean, metres: number | null }} Calibration */
/** @typedef {{ kind: keyof typeof POINTS, name: string, points: Vector[] }} Mark */
/** @typedef {{ name: string, position: Vector, target: Vector, up: Vector, field_of_view: number, roll: number }} SavedView */
/** @typedef {{ version: number, calibration: Calibration | null, marks: Mark[], viewpoints: SavedView[] }} Survey */

/** The least and the most points of each kind of mark. */
export const POINTS = {
  point: [1, 1],
  distance: [2, 2],
  height: [2, 2],
  area: [3, 1000],
  label: [1, 1],
};
/** @type {Survey} */
export const NO_SURVEY = { version: 1, calibration: null, marks: [], viewpoints: [] };
/** @type {Similarity} */
export const IDENTITY = { scale: 1, rotation: [1, 0, 0, 0], shift: [0, 0, 0] };
const [SURVEY, BAKED] = ["SplatkitSurvey: ", "Calibrated: "];

/** @param {Similarity} similarity */
export const matrixOf = ({ scale, rotation: quaternion, shift }) =>
  multiply(rotation(quaternion, shift), scaling([scale, scale, scale]));

/** From a file's rows back to the capture's coordinates, which cameras and other files have.
 * @param {Attributes} attributes @returns {Matrix} */
export function toCapture({ turn: [w, ...axis] = IDENTITY.rotation, offset, place }) {
  const unturned = rotation([-w, ...axis], offset);
  const [scale, ...rest] = textAfter(BAKED, place).split(" ").map(Number);
  const baked = { scale, rotation: rest.slice(0, 4), shift: rest.slice(4) };
  return isSimilarity(baked) ? multiply(invert(matrixOf(baked)), unturned) : unturned;
}

/** @param {string[]} comments A file's. @returns {Survey} */
export function surveyIn(comments) {
  const text = textAfter(SURVEY, comments);
  return text ? checked(JSON.parse(atob(text))) : NO_SURVEY;
}

/** The survey in a model's survey.json, or null if that is of an earlier file of the model's name.
 * @param {Blob} file @param {Blob} model */
export async function surveyBeside(file, model) {
  const record = JSON.parse(await file.text());
  return !record.model || record.model === (await fingerprint(model)) ? checked(record) : null;
}

/** As in splatkit/formats/survey_file.py. @param {Blob} model */
async function fingerprint(model) {
  const digest = await crypto.subtle.digest("SHA-256", await model.slice(0, 1 << 20).arrayBuffer());
  return `${model.size}-${new DataView(digest).getBigUint64(0).toString(16).padStart(16, "0")}`;
}

/** @param {Survey} record @returns {Survey} */
function checked({ version, calibration, marks, viewpoints }) {
  if (version !== NO_SURVEY.version) throw new Error("its labels are of a newer splatkit");
  const isWhole =
    (!calibration || isSimilarity(calibration)) && marks.every(isMark) && viewpoints.every(isView);
  if (!isWhole) throw new Error("the record of its scale, level and labels is malformed");
  return { version, calibration, marks, viewpoints };
}

/** In base64, since a label may hold anything. @param {Survey} survey */
export function commentsOf(survey) {
  const ascii = JSON.stringify(survey).replace(
    /[^ -~]/g,
    (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
  return (btoa(ascii).match(/.{1,200}/g) ?? []).map((piece) => SURVEY + piece);
}

/** @param {string} start @param {string[]} comments */
const textAfter = (start, comments) =>
  comments.flatMap((line) => (line.startsWith(start) ? [line.slice(start.length)] : [])).join("");

/** @param {Vector} numbers */
const isVector = (numbers, count = 3) => numbers.length === count && numbers.every(Number.isFinite);

/** @param {Similarity} similarity */
const isSimilarity = ({ scale, rotation: quaternion, shift }) =>
  scale > 0 &&
  isVector([scale, ...shift], 4) &&
  isVector(quaternion, 4) &&
  quaternion.some(Boolean);

/** @param {Mark} mark */
const isMark = ({ kind, name, points }) =>
  typeof name === "string" &&
  points.length >= POINTS[kind]?.[0] &&
  points.length <= POINTS[kind][1] &&
  points.every((point) => isVector(point));

/** @param {SavedView} view */
const isView = ({ name, position, target, up, field_of_view, roll }) =>
  typeof name === "string" &&
  [position, target, up].every((vector) => isVector(vector)) &&
  `${position}` !== `${target}` &&
  field_of_view > 0 &&
  field_of_view < 180 &&
  Number.isFinite(roll);
