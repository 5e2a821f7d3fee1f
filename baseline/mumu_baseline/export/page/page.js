// Takes a photo or the camera's frames to the worker, and shows what comes back.

import { bestPerLocation, defaultCount, drawBoxes } from "./boxes.js";

// A larger photo only costs memory: the model sees a few hundred pixels.
const MAX_SIDE = 2048;

const { choose, camera, file, status, loading, video, result, photo, boxes, caption, tags, shown, count, json } =
  Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
let detections = [];
// The photo or camera session that may change the page. Starting another one, or Stop, aborts it.
let job = new AbortController();

function say(text, failed = false) {
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

// Each request has a channel of its own, so no answer can reach another.
function ask(pixels) {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve, reject) => {
    worker.onerror = (event) => reject(new Error(event.message ?? "A script in web/ did not load."));
    port1.onmessage = ({ data }) => {
      if (data.progress) return showProgress(...data.progress);
      port1.close();
      data.error ? reject(new Error(data.error)) : resolve(data);
    };
    worker.postMessage(pixels, [port2]);
  });
}

function showProgress(received, total) {
  loading.value = received / total;
  const megabytes = (bytes) => (bytes / 1e6).toFixed(0);
  const text = received < total ? `Loading the model: ${megabytes(received)} of ${megabytes(total)} MB…` : "Starting the model…";
  if (text !== status.textContent) say(text);
}

function redraw() {
  drawBoxes(boxes, detections.slice(0, count.valueAsNumber));
  shown.value = count.value;
}

function show(frame, answer, width, height, keepsCount) {
  Object.assign(photo, { width: frame.width, height: frame.height }).getContext("2d").drawImage(frame, 0, 0);
  const inPixels = answer.detections.map(({ label, score, box }) => ({
    label,
    score: +score.toFixed(6),
    bbox_xyxy: box.map((share, side) => +(share * (side % 2 ? height : width)).toFixed(2)),
  }));
  detections = bestPerLocation(inPixels.map((detection, row) => ({ ...detection, box: answer.detections[row].box })));
  caption.textContent = answer.caption;
  const item = (label) => Object.assign(document.createElement("li"), { textContent: label.replaceAll("_", " ") });
  tags.replaceChildren(...Object.values(answer.tags).flat().map(item));
  json.textContent = JSON.stringify({ tags: answer.tags, caption: answer.caption, detections: inPixels });
  Object.assign(result, { hidden: false, ariaBusy: false });
  if (!keepsCount) count.value = defaultCount(detections);
  redraw();
}

async function predict(source, width, height, signal, keepsCount = false) {
  signal.throwIfAborted();
  const scale = Math.min(1, MAX_SIDE / Math.max(width, height));
  const frame = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  const context = frame.getContext("2d", { willReadFrequently: true });
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, frame.width, frame.height);
  context.drawImage(source, 0, 0, frame.width, frame.height);
  const started = performance.now();
  const answer = await ask(context.getImageData(0, 0, frame.width, frame.height));
  signal.throwIfAborted();
  show(frame, answer, width, height, keepsCount);
  say(`Done in ${((performance.now() - started) / 1000).toFixed(1)} s.`);
}

function stopJob() {
  job.abort();
  job = new AbortController();
  Object.assign(video, { srcObject: null, hidden: true });
  camera.textContent = "Use the camera";
  // What is still dimmed belongs to an earlier photo.
  if (result.ariaBusy === "true") result.hidden = true;
}

async function startJob(failure, work) {
  result.ariaBusy = false;
  stopJob();
  const { signal } = job;
  result.ariaBusy = true;
  say("Looking…");
  try {
    await work(signal);
  } catch (error) {
    if (!signal.aborted) say(`${failure} ${error.message}`, true);
  }
  if (!signal.aborted) stopJob();
}

async function decode(chosen) {
  try {
    // Like the Python code, this turns a photo upright and leaves its colours as they are stored.
    return await createImageBitmap(chosen, { colorSpaceConversion: "none" });
  } catch {
    const isHeic = /^ftyp(he[iv]|m[is]f1)/.test(await chosen.slice(4, 12).text());
    throw new Error(
      isHeic
        ? "This browser cannot decode HEIC. Save the photo as JPEG, or open this page in Safari."
        : "It is damaged, or not an image that this browser can decode. Choose a JPEG, PNG or WebP.",
    );
  }
}

async function watchCamera(signal) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow it only over HTTPS, or on localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  const release = () => stream.getTracks().forEach((track) => track.stop());
  if (signal.aborted) return release();
  signal.addEventListener("abort", release);
  Object.assign(video, { srcObject: stream, hidden: false });
  camera.textContent = "Stop the camera";
  await video.play();
  for (let frame = 0; stream.active; frame++) await predict(video, video.videoWidth, video.videoHeight, signal, frame > 0);
}

choose.onclick = () => file.click();
file.onchange = () => {
  const [chosen] = file.files;
  file.value = "";
  if (!chosen) return;
  startJob(`Cannot read ${chosen.name}.`, async (signal) => {
    const image = await decode(chosen);
    await predict(image, image.width, image.height, signal);
  });
};
camera.onclick = () => {
  if (!video.srcObject) return startJob("Cannot use the camera.", watchCamera);
  stopJob();
  say("The camera is off.");
};
count.oninput = redraw;
new ResizeObserver(redraw).observe(photo);

say("Loading the model…");
loading.hidden = false;
try {
  await ask(null);
  choose.disabled = camera.disabled = false;
  say("Ready.");
} catch (error) {
  const advice = "Check the connection and reload the page. If this persists, put the whole export on the server again.";
  say(`Cannot load the model. ${error.message} ${advice}`, true);
}
loading.hidden = true;
