// Drawing boxes by the rule of mumu_scoring's `top_detections` and `place_labels`. A test compares the two.

const MAX_BOXES = 8;
const MIN_SHARE_OF_BEST_SCORE = 1 / 3;
const SAME_LOCATION = 0.05; // Of the diagonal.
const MAX_COVERED_SHARE = 0.25;
const MAX_CHARACTERS = 30;

// An open-vocabulary model gives one box many labels, of which this keeps the best.
export function bestPerLocation(detections) {
  const kept = [];
  for (const detection of detections) {
    const [x1, y1, x2, y2] = detection.bbox_xyxy;
    const distance = (other) => Math.hypot(...other.bbox_xyxy.map((side, n) => side - detection.bbox_xyxy[n]));
    if (kept.every((other) => distance(other) > SAME_LOCATION * Math.hypot(x2 - x1, y2 - y1))) kept.push(detection);
  }
  return kept;
}

export function defaultCount(detections) {
  return detections.slice(0, MAX_BOXES).filter(({ score }) => score >= MIN_SHARE_OF_BEST_SCORE * detections[0].score).length;
}

// Each label's rectangle, inside the picture and clear of the earlier ones, or null if it is left out.
export function placeLabels(boxes, widths, height, [pictureWidth, pictureHeight]) {
  const clamp = (value, max) => Math.min(Math.max(value, 0), max);
  const overlap = (a, b) => b && a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
  const places = [];
  let freeArea = MAX_COVERED_SHARE * pictureWidth * pictureHeight;
  boxes.forEach(([x1, y1, x2, y2], row) => {
    const width = widths[row];
    const tops = [y1 - height, y2, y1, y2 - height].map((top) => clamp(top, pictureHeight - height));
    const lefts = [x1, x2 - width].map((left) => clamp(left, pictureWidth - width));
    const candidates = tops.flatMap((top) => lefts.map((left) => [left, top, left + width, top + height]));
    const fits = width * height <= freeArea && width <= pictureWidth && height <= pictureHeight;
    const place = (fits && candidates.find((candidate) => !places.some((other) => overlap(candidate, other)))) || null;
    if (place) freeArea -= width * height;
    places.push(place);
  });
  return places;
}

function shortened(text) {
  const letters = [...text];
  return letters.length <= MAX_CHARACTERS ? text : [...letters.slice(0, MAX_CHARACTERS - 6), "…", ...letters.slice(-5)].join("");
}

// `layer` covers the photo. Each detection's `box` spans 0 to 1.
export function drawBoxes(layer, detections) {
  const coloured = (name, label) => {
    const element = document.createElement(name);
    const hue = [...label].reduce((sum, letter) => (31 * sum + letter.codePointAt(0)) % 360, 0);
    element.style.setProperty("--colour", `hsl(${hue} 90% 68%)`);
    return element;
  };
  const borders = detections.map(({ label }) => coloured("div", label));
  const labels = detections.map(({ label, score }) =>
    Object.assign(coloured("span", label), { textContent: shortened(`${label} ${score.toFixed(2)}`) }),
  );
  layer.replaceChildren(...[...borders].reverse(), ...labels);
  const { width, height } = layer.getBoundingClientRect();
  const boxes = detections.map(({ box }) => box.map((share, side) => share * (side % 2 ? height : width)));
  const sizes = labels.map((label) => label.getBoundingClientRect());
  const places = placeLabels(boxes, sizes.map((size) => size.width), sizes[0]?.height, [width, height]);
  const move = (element, [x1, y1, x2, y2]) => (element.style.inset = `${y1}px ${width - x2}px ${height - y2}px ${x1}px`);
  borders.forEach((border, row) => move(border, boxes[row]));
  labels.forEach((label, row) => (places[row] ? move(label, places[row]) : label.remove()));
}
