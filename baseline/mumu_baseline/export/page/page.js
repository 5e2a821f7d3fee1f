// Takes a photo or the camera's frames to the worker, and draws what comes back.

// A larger photo only costs memory: the model sees a few hundred pixels.
const LONGEST_SIDE = 2048;
// At first the page shows the boxes that reach this share of the best one's score.
const SHOWN_SHARE = 0.5;
// Boxes whose corners differ by less than this share of a diagonal mark one place.
const SAME_PLACE = 0.05;

const { choose, camera, file, status, video, result, photo, boxes, caption, tags, shown, count, json } =
  Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
let detections = [];
let isBusy = true;

function say(text, failed = false) {
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

function setBusy(busy) {
  isBusy = busy;
  choose.disabled = busy;
  camera.disabled = busy && !video.srcObject;
}

function ask(message) {
  return new Promise((resolve, reject) => {
    worker.onerror = (event) => reject(new Error(event.message ?? "a file of the page is missing"));
    worker.onmessage = ({ data }) => (data.error ? reject(new Error(data.error)) : resolve(data));
    worker.postMessage(message);
  });
}

function element(name, textContent) {
  return Object.assign(document.createElement(name), { textContent });
}

// An open-vocabulary model gives one box many labels. As in MUMU's other pages, only the best is drawn.
function surestAtEachPlace(found) {
  const kept = [];
  for (const each of found) {
    const [x1, y1, x2, y2] = each.bbox_xyxy;
    const distance = (other) => Math.hypot(...other.bbox_xyxy.map((side, n) => side - each.bbox_xyxy[n]));
    if (kept.every((other) => distance(other) > SAME_PLACE * Math.hypot(x2 - x1, y2 - y1))) kept.push(each);
  }
  return kept;
}

function drawBoxes() {
  const drawn = detections.slice(0, count.valueAsNumber).map(({ label, score, box: [x1, y1, x2, y2] }) => {
    const frame = element("div", "");
    const [left, top, width, height] = [x1, y1, x2 - x1, y2 - y1].map((share) => `${100 * share}%`);
    const hue = [...label].reduce((sum, letter) => (31 * sum + letter.codePointAt(0)) % 360, 0);
    Object.assign(frame.style, { left, top, width, height });
    frame.style.setProperty("--colour", `hsl(${hue} 90% 68%)`);
    frame.classList.toggle("right", x1 > 0.7);
    frame.append(element("span", `${label} ${score.toFixed(2)}`));
    return frame;
  });
  boxes.replaceChildren(...drawn.reverse());
  shown.value = drawn.length;
}

async function look(source, width, height) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const frame = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  const pen = frame.getContext("2d", { willReadFrequently: true });
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, frame.width, frame.height);
  pen.drawImage(source, 0, 0, frame.width, frame.height);
  const started = performance.now();
  const found = await ask(pen.getImageData(0, 0, frame.width, frame.height));

  Object.assign(photo, { width: frame.width, height: frame.height }).getContext("2d").drawImage(frame, 0, 0);
  const inPixels = found.detections.map(({ label, score, box }) => ({
    label,
    score: +score.toFixed(6),
    bbox_xyxy: box.map((share, side) => +(share * (side % 2 ? height : width)).toFixed(2)),
  }));
  detections = surestAtEachPlace(inPixels.map((each, n) => ({ ...each, box: found.detections[n].box })));
  if (result.hidden || !video.srcObject) {
    count.value = detections.filter(({ score }) => score >= SHOWN_SHARE * detections[0].score).length;
  }
  drawBoxes();
  caption.textContent = found.caption;
  const labels = Object.values(found.tags).flat();
  tags.replaceChildren(...labels.map((label) => element("li", label.replaceAll("_", " "))));
  json.textContent = JSON.stringify({ tags: found.tags, caption: found.caption, detections: inPixels });
  result.hidden = false;
  say(`Done in ${((performance.now() - started) / 1000).toFixed(1)} s.`);
}

function stopCamera() {
  video.srcObject?.getTracks().forEach((track) => track.stop());
  Object.assign(video, { srcObject: null, hidden: true });
  camera.textContent = "Use the camera";
  setBusy(isBusy);
}

async function attempt(failure, work) {
  setBusy(true);
  try {
    await work();
  } catch (error) {
    say(`${failure} ${error.message}`, true);
  }
  isBusy = false;
  stopCamera();
}

async function lookAtFile() {
  const [chosen] = file.files;
  file.value = "";
  if (!chosen) return;
  await attempt(`Cannot read ${chosen.name}.`, async () => {
    say("Looking…");
    // Like the Python code, this turns a photo upright and leaves its colours as they are stored.
    const image = await createImageBitmap(chosen, { colorSpaceConversion: "none" });
    await look(image, image.width, image.height);
  });
}

async function watchCamera() {
  if (!navigator.mediaDevices) throw new Error("Browsers allow it only over HTTPS, or on localhost.");
  video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  video.hidden = false;
  await video.play();
  camera.textContent = "Stop the camera";
  setBusy(true);
  say("Looking…");
  while (video.srcObject?.active) await look(video, video.videoWidth, video.videoHeight);
}

choose.onclick = () => file.click();
file.onchange = lookAtFile;
camera.onclick = () => (video.srcObject ? stopCamera() : attempt("Cannot use the camera.", watchCamera));
count.oninput = drawBoxes;

say("Loading the model…");
ask(null).then(
  () => {
    setBusy(false);
    say("Ready.");
  },
  (error) => say(`Cannot load the model: ${error.message}`, true),
);
