// Runs the graphs away from the page's thread. Thresholds, classes and limits come from settings.json.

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
  env.wasm.wasmBinary = files.runtime;
  const externalData = [{ path: settings.files.weights.path.split("/").pop(), data: files.weights }];
  const graphs = {};
  for (const name of ["resize", "image", "decoder"]) graphs[name] = await InferenceSession.create(files[name], { externalData });
  return { settings, graphs };
}

// The likeliest token that is text, repeats no long run, and is not the end before a word.
function nextToken(logits, generated, { bytes, end, repeated_ngram }) {
  const size = repeated_ngram - 1;
  const tail = generated.slice(-size);
  const loops = generated.filter((_, at) => at >= size && tail.every((token, n) => token === generated[at - size + n]));
  const isAllowed = (token) => (token === end ? generated.length : bytes[token] && !loops.includes(token));
  let best = end;
  let highest = -Infinity;
  logits.forEach((logit, token) => {
    if (logit > highest && isAllowed(token)) [best, highest] = [token, logit];
  });
  return best;
}

async function generate(decoder, image, text) {
  const floats = decoder.inputMetadata.filter(({ type }) => type === "float32");
  const nothing = ({ shape }) => new Tensor("float32", [], shape.map((side) => (Number.isInteger(side) ? side : 0)));
  const empty = Object.fromEntries(floats.map((input) => [input.name, nothing(input)]));
  const generated = [];
  if (!text.max_tokens) return "";
  let [state, tokens] = [{ image }, text.prompt];
  while (generated.length < text.max_tokens) {
    const { logits, ...next } = await decoder.run({ ...empty, ...state, tokens: new Tensor("int64", tokens, [1, tokens.length]) });
    tokens = [nextToken(logits.data, generated, text)];
    if (tokens[0] === text.end) break;
    generated.push(tokens[0]);
    state = Object.fromEntries(Object.entries(next).map(([name, value]) => [name.slice(text.next.length), value]));
  }
  const caption = new TextDecoder().decode(Uint8Array.from(generated.flatMap((token) => text.bytes[token])));
  return caption.replaceAll("\ufffd", "").replace(/\s+/g, " ").trim() + (generated.length < text.max_tokens ? "" : "…");
}

// As Postprocessor.tags: of conflicting tags, the one with the largest odds ratio over its threshold stays.
function chooseTags(namespaces, probabilities, caption) {
  const odds = (probability) => (probability + 1e-9) / (1 - probability + 1e-9);
  const passing = Object.values(namespaces).flat().flatMap(({ name, cue, thresholds, conflicts }) => {
    const [probability, threshold] = [probabilities.get(name), thresholds[+new RegExp(cue, "iu").test(caption)]];
    return probability >= threshold ? [{ name, conflicts, margin: odds(probability) / odds(threshold) }] : [];
  });
  const kept = new Set();
  for (const { name, conflicts } of passing.sort((a, b) => b.margin - a.margin)) {
    if (!conflicts.some((other) => kept.has(other))) kept.add(name);
  }
  const chosen = (rules) => rules.filter(({ name }) => kept.has(name)).map(({ label }) => label);
  return Object.fromEntries(Object.entries(namespaces).map(([namespace, rules]) => [namespace, chosen(rules)]));
}

async function predict({ settings, graphs }, { data, width, height }) {
  const photo = new Tensor("uint8", new Uint8Array(data.buffer), [1, height, width, 4]);
  const outputs = await graphs.image.run(await graphs.resize.run({ photo }));
  const caption = await generate(graphs.decoder, outputs.image, settings.text);
  const probabilities = new Map(Object.values(settings.tags).flat().map(({ name }, row) => [name, outputs["tag.tags"].data[row]]));
  const [boxes, scores, classes] = ["boxes", "scores", "names"].map((key) => [...(outputs[`box.${key}`]?.data ?? [])]);
  const detections = scores.map((score, at) => ({ label: settings.classes[classes[at]], score, box: boxes.slice(4 * at, 4 * at + 4) }));
  const tags = chooseTags(settings.tags, probabilities, caption);
  return { tags, caption: caption || settings.text.fallback, detections: detections.filter(({ score }) => score > 0) };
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
