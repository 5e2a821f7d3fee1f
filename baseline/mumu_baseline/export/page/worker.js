// Runs the graphs away from the page's thread. They make every choice: this only passes values between them.

import { env, InferenceSession, Tensor } from "./ort.js";

async function download(path, onChunk = () => {}) {
  try {
    // Asks the server each time, so that the browser's cache cannot mix two exports.
    const response = await fetch(path, { cache: "no-cache" });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const counting = new TransformStream({
      transform(chunk, stream) {
        onChunk(chunk.length);
        stream.enqueue(chunk);
      },
    });
    return new Uint8Array(await new Response(response.body.pipeThrough(counting)).arrayBuffer());
  } catch (error) {
    throw new Error(`${path.split("/").pop()} did not download (${error.message}).`);
  }
}

async function load(onProgress) {
  const settings = JSON.parse(new TextDecoder().decode(await download("settings.json")));
  const total = Object.values(settings.files).reduce((sum, { size }) => sum + size, 0);
  const files = {};
  let received = 0;
  for (const [name, { path, size }] of Object.entries(settings.files)) {
    files[name] = await download(path, (length) => onProgress((received += length), total));
    if (files[name].length !== size) throw new Error(`${path.split("/").pop()} has ${files[name].length} bytes, not ${size}.`);
  }
  const { runtime, weights, ...models } = files;
  env.wasm.wasmBinary = runtime;
  const externalData = [{ path: settings.files.weights.path.split("/").pop(), data: weights }];
  const graphs = {};
  for (const [name, model] of Object.entries(models)) graphs[name] = await InferenceSession.create(model, { externalData });
  return { settings, graphs };
}

// Zeros for each input, with a length of 0 where the length may vary.
function blankInputs(graph) {
  const blank = ({ name, type, shape }) => {
    const sides = shape.map((side) => (Number.isInteger(side) ? side : 0));
    return [name, new Tensor(type, Array(sides.reduce((size, side) => size * side, 1)).fill(0), sides)];
  };
  return Object.fromEntries(graph.inputMetadata.map(blank));
}

async function generate({ decoder, search }, image, { text, next }) {
  const carried = (outputs) => Object.fromEntries(Object.entries(outputs).map(([name, value]) => [name.slice(next.length), value]));
  const decode = async (cache, tokens) => {
    const inputs = { ...blankInputs(decoder), ...cache, tokens: new Tensor("int64", tokens, [1, tokens.length]) };
    const { logits, ...rest } = await decoder.run(inputs);
    return { logits: logits.data, cache: carried(rest) };
  };
  let rows = Array(text.beams).fill(await decode({ image }, text.prompt));
  let { logits, ...beams } = blankInputs(search);
  for (let step = 0; ; step++) {
    rows.forEach((row, at) => logits.data.set(row.logits, at * row.logits.length));
    const { parents, tokens, done, best, ...rest } = await search.run({ ...beams, logits, step: new Tensor("int64", [step], []) });
    if (done.data[0]) return Array.from(best.data, Number);
    const grown = [];
    for (const [at, parent] of parents.data.entries()) grown.push(await decode(rows[parent].cache, [tokens.data[at]]));
    [rows, beams] = [grown, carried(rest)];
  }
}

function asText(tokens, { bytes, end }) {
  const text = new TextDecoder().decode(Uint8Array.from(tokens.flatMap((token) => bytes[token] ?? [])));
  return text.replaceAll("\ufffd", "").replace(/[\s\p{Cc}]+/gu, " ").trim() + (tokens.includes(end) ? "" : "…");
}

async function givenTags(graph, probabilities, caption, { tags, namespaces }) {
  const named = new Tensor("bool", tags.map(({ cue }) => new RegExp(cue, "iu").test(caption)));
  const { given } = await graph.run({ probabilities, named });
  const labels = (name) => tags.filter(({ namespace }, row) => namespace === name && given.data[row]).map(({ label }) => label);
  return Object.fromEntries(namespaces.map((name) => [name, labels(name)]));
}

// Boxes span 0 to 1 of the photo. One that lies in the padding has no area left.
function detectionsOf(outputs, [down, across], classes) {
  const [boxes, scores, rows] = ["boxes", "scores", "names"].map((key) => [...(outputs[`box.${key}`]?.data ?? [])]);
  const boxAt = (at) => boxes.slice(4 * at, 4 * at + 4).map((value, side) => Math.min(1, value / (side % 2 ? down : across)));
  return scores
    .map((score, at) => ({ label: classes[rows[at]], score, box: boxAt(at) }))
    .filter(({ label, score, box }) => label && score > 0 && box[0] < 1 && box[1] < 1);
}

async function predict({ settings, graphs }, { data, width, height }) {
  const photo = new Tensor("uint8", new Uint8Array(data.buffer), [1, height, width, 4]);
  const { pixels, covered } = await graphs.resize.run({ photo });
  const outputs = await graphs.image.run({ pixels });
  const caption = graphs.search ? asText(await generate(graphs, outputs.image, settings), settings.text) : "";
  return {
    tags: await givenTags(graphs.tags, outputs["tag.tags"], caption, settings),
    caption: caption || settings.text.fallback,
    detections: detectionsOf(outputs, covered.data, settings.classes),
  };
}

let model;
// A session takes one run at a time.
let queue = Promise.resolve();
onmessage = ({ data: photo, ports: [port] }) => {
  queue = queue.then(async () => {
    try {
      model ??= await load((...progress) => port.postMessage({ progress }));
      port.postMessage(photo ? await predict(model, photo) : {});
    } catch (error) {
      port.postMessage({ error: error.message ?? String(error) });
    }
  });
};
