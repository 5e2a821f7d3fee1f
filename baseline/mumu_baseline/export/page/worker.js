// Runs the graphs away from the page's thread. Thresholds, names and limits come from settings.json.

import { InferenceSession, Tensor } from "./ort.js";

async function download(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(`${path} gave status ${response.status}.`);
  return response;
}

async function load() {
  const settings = await (await download("settings.json")).json();
  const bytes = async (path) => new Uint8Array(await (await download(path)).arrayBuffer());
  const externalData = [{ path: settings.weights, data: await bytes(`../model/${settings.weights}`) }];
  const graphs = {};
  for (const [name, path] of Object.entries(settings.graphs)) {
    graphs[name] = await InferenceSession.create(await bytes(path), { externalData });
  }
  return { settings, graphs };
}

// The likeliest token that is text, repeats no long run, and is not the end before a word.
function nextToken(logits, written, { bytes, end, repeated_ngram }) {
  const size = repeated_ngram - 1;
  const tail = written.slice(-size);
  const loops = written.filter((_, at) => at >= size && tail.every((token, n) => token === written[at - size + n]));
  const isAllowed = (token) => (token === end ? written.length : bytes[token] && !loops.includes(token));
  let best = end;
  let highest = -Infinity;
  logits.forEach((logit, token) => {
    if (logit > highest && isAllowed(token)) [best, highest] = [token, logit];
  });
  return best;
}

async function write(writer, image, text) {
  const floats = writer.inputMetadata.filter(({ type }) => type === "float32");
  const nothing = ({ shape }) => new Tensor("float32", [], shape.map((side) => (Number.isInteger(side) ? side : 0)));
  const empty = Object.fromEntries(floats.map((input) => [input.name, nothing(input)]));
  const written = [];
  let [state, tokens] = [{ image }, text.prompt];
  while (written.length < text.max_tokens) {
    const { logits, ...next } = await writer.run({ ...empty, ...state, tokens: new Tensor("int64", tokens, [1, tokens.length]) });
    tokens = [nextToken(logits.data, written, text)];
    if (tokens[0] === text.end) break;
    written.push(tokens[0]);
    state = Object.fromEntries(Object.entries(next).map(([name, value]) => [name.slice(text.next.length), value]));
  }
  const said = new TextDecoder().decode(Uint8Array.from(written.flatMap((token) => text.bytes[token])));
  return said.replaceAll("\ufffd", "").replace(/\s+/g, " ").trim() + (written.length < text.max_tokens ? "" : "…");
}

// As Pipeline.tags: of conflicts, the one whose odds pass its threshold's furthest stays.
function chooseTags(namespaces, probabilities, caption) {
  const odds = (probability) => (probability + 1e-9) / (1 - probability + 1e-9);
  const passing = Object.values(namespaces).flat().flatMap(({ name, cue, thresholds, conflicts }) => {
    const [probability, threshold] = [probabilities.get(name), thresholds[+new RegExp(cue, "iu").test(caption)]];
    return probability >= threshold ? [{ name, conflicts, lead: odds(probability) / odds(threshold) }] : [];
  });
  const kept = new Set();
  for (const { name, conflicts } of passing.sort((a, b) => b.lead - a.lead)) {
    if (!conflicts.some((rival) => kept.has(rival))) kept.add(name);
  }
  const chosen = (rules) => rules.filter(({ name }) => kept.has(name)).map(({ label }) => label);
  return Object.fromEntries(Object.entries(namespaces).map(([namespace, rules]) => [namespace, chosen(rules)]));
}

async function predict({ settings, graphs }, { data, width, height }) {
  const photo = new Tensor("uint8", new Uint8Array(data.buffer), [1, height, width, 4]);
  const seen = await graphs.image.run(await graphs.resize.run({ photo }));
  const caption = await write(graphs.decoder, seen.image, settings.text);
  const probabilities = new Map(Object.values(settings.tags).flat().map(({ name }, row) => [name, seen["tag.tags"].data[row]]));
  const [boxes, scores, classes] = ["boxes", "scores", "names"].map((key) => [...(seen[`box.${key}`]?.data ?? [])]);
  const detections = scores.map((score, at) => ({ label: settings.classes[classes[at]], score, box: boxes.slice(4 * at, 4 * at + 4) }));
  const tags = chooseTags(settings.tags, probabilities, caption);
  return { tags, caption: caption || settings.text.fallback, detections: detections.filter(({ score }) => score > 0) };
}

let model;
onmessage = async ({ data: photo }) => {
  try {
    model ??= await load();
    postMessage(photo ? await predict(model, photo) : {});
  } catch (error) {
    postMessage({ error: error.message ?? String(error) });
  }
};
