// Marks over the picture: their lines, their points, and a tag with each one's name or result.

/** @import { Vector } from "../../core/algebra.js" */
/** @import { Mark } from "../../core/survey.js" */
/** @import { View } from "../../core/view.js" */
import { add, dot, scale, subtract } from "../../core/algebra.js";
import { ACCENT, addLine, pixelOf } from "../overlay.js";

/**
 * A mark in the world's coordinates.
 * @typedef {{ kind: Mark["kind"], points: Vector[], tag: string, isChosen: boolean }} Figure
 */

const DARK = "#18191de8";
const RING = 5;
const TAG = { height: 22, margin: 7, lift: 12, letters: 48 };

/** @param {CanvasRenderingContext2D} context @param {View} view @param {Figure[]} figures @param {Vector} up */
export function paintFigures(context, view, figures, up) {
  Object.assign(context, { lineJoin: "round", lineCap: "round", textBaseline: "middle" });
  context.font = "600 13px system-ui, sans-serif";
  for (const figure of figures) paintLines(context, view, figure, up);
  /** The tags so far, as left, top and width. @type {number[][]} */
  const taken = [];
  for (const figure of figures.toSorted((a, b) => Number(b.isChosen) - Number(a.isChosen))) {
    const { kind, points } = figure;
    const along = kind === "height" && points.length > 1 ? plumbLine(points, up).slice(1) : points;
    const middle = scale(
      along.reduce((a, b) => add(a, b)),
      1 / along.length,
    );
    const pixel = figure.tag && pixelOf(view, middle);
    if (pixel) paintTag(context, view, pixel, figure, taken);
  }
}

/** From the lower point along the level, and then straight up. @param {Vector[]} ends @param {Vector} up */
function plumbLine(ends, up) {
  const [low, high] = ends.toSorted((a, b) => dot(subtract(a, b), up));
  return [low, add(high, up, dot(subtract(low, high), up)), high];
}

/** @param {CanvasRenderingContext2D} context @param {View} view @param {Figure} figure @param {Vector} up */
function paintLines(context, view, { kind, points, isChosen }, up) {
  const color = isChosen ? ACCENT : "#fff";
  const pixels = points.flatMap((point) =>
    [pixelOf(view, point)].filter((pixel) => pixel !== null),
  );
  if (kind === "area" && pixels.length === points.length) {
    context.beginPath();
    for (const [x, y] of pixels) context.lineTo(x, y);
    context.fillStyle = isChosen ? `${ACCENT}40` : "#fff3";
    context.fill();
  }
  const isPlumb = kind === "height" && points.length > 1;
  const path = kind === "area" ? [...points, points[0]] : isPlumb ? plumbLine(points, up) : points;
  context.beginPath();
  for (const [k, point] of path.slice(1).entries()) addLine(context, view, path[k], point);
  // Open rings, so that what was aimed at stays in sight.
  for (const [x, y] of pixels) {
    context.moveTo(x + RING, y);
    context.arc(x, y, RING, 0, 2 * Math.PI);
  }
  for (const [strokeStyle, lineWidth] of [
    ["#000a", 4],
    [color, 2],
  ])
    Object.assign(context, { strokeStyle, lineWidth }).stroke();
}

/** Above its place, and higher where another is in the way.
 * @param {CanvasRenderingContext2D} context @param {View} view @param {number[]} pixel
 * @param {Figure} figure @param {number[][]} taken */
function paintTag(context, view, [x, y], { kind, tag, isChosen }, taken) {
  if (x < 0 || x > view.width || y < 0 || y > view.height) return;
  const letters = [...tag];
  const text = letters.length > TAG.letters ? `${letters.slice(0, TAG.letters).join("")}…` : tag;
  const width = context.measureText(text).width + 2 * TAG.margin;
  const left = Math.max(Math.min(x - width / 2, view.width - width), 0);
  let top = Math.max(y - TAG.lift - TAG.height, 0);
  const isInTheWay = (/** @type {number[]} */ [l, t, w]) =>
    l < left + width && left < l + w && Math.abs(t - top) < TAG.height;
  for (let tries = 0; taken.some(isInTheWay); tries++) {
    if (tries === 2) return;
    top -= TAG.height + 2;
  }
  taken.push([left, top, width]);
  const isLabel = kind === "label";
  context.beginPath();
  context.roundRect(left, top, width, TAG.height, 6);
  context.rect(x - 1, top + TAG.height, 2, Math.max(y - RING - top - TAG.height, 0));
  context.fillStyle = isLabel ? "#fffffff0" : DARK;
  context.fill();
  context.fillStyle = isLabel ? DARK : isChosen ? ACCENT : "#fff";
  context.fillText(text, left + TAG.margin, top + TAG.height / 2 + 1);
}
