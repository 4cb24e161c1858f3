// Sends one question with its files, and shows the answer as it comes.

const PREVIEWS = { image: "img", video: "video", audio: "audio" };
const attachments = new Set();
let asking = null;

function attach(file) {
  const type = file.type.split("/")[0];
  const kind = Object.hasOwn(PREVIEWS, type) ? type : /\.(mkv|ts|m2ts|flv)$/i.test(file.name) ? "video" : "image";
  const attachment = { file, kind };
  const preview = Object.assign(element(PREVIEWS[kind], ""), { src: URL.createObjectURL(file), controls: true, alt: "" });
  const remove = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: `Remove ${file.name}` });
  const item = element("li", "quiet", preview, file.name, remove);
  remove.onclick = () => {
    attachments.delete(attachment);
    URL.revokeObjectURL(preview.src);
    item.remove();
  };
  attachments.add(attachment);
  byId("attachments").append(item);
}

function contentPart({ file, kind }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: `${kind}_url`, [`${kind}_url`]: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name}: ${reader.error.message}`));
    reader.readAsDataURL(file);
  });
}

async function startChat(fields, signal) {
  const text = byId("prompt").value;
  const content = [...(await Promise.all([...attachments].map(contentPart))), ...(text ? [{ type: "text", text }] : [])];
  if (!content.length) throw new Error("Type a question, or add a file.");
  const options = { max_tokens: byId("max-tokens").valueAsNumber, stream_options: { include_usage: true } };
  const body = JSON.stringify({ ...fields, ...options, messages: [{ role: "user", content }] });
  return call("v1/chat/completions", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
}

function startTranscription(fields, signal) {
  if (attachments.size !== 1) throw new Error(`${fields.model} transcribes speech. Add one sound or video.`);
  const body = new FormData();
  for (const field of Object.entries({ ...fields, file: [...attachments][0].file })) body.append(...field);
  return call("v1/audio/transcriptions", { method: "POST", body, signal });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

async function ask(signal) {
  const model = models.find((each) => each.name === byId("model").value);
  if (!model) throw new Error("No model is being served.");
  const fields = { model: model.name, temperature: byId("temperature").valueAsNumber, stream: true, return_timeline: true };
  const startedMs = performance.now();
  const response = await (model.transcribes ? startTranscription : startChat)(fields, signal);
  const firstMs = performance.now();
  const figures = [`First token after ${seconds((firstMs - startedMs) / 1000)}`];
  const showFigures = () => (byId("figures").textContent = [...figures, `request ${response.headers.get("X-Request-Id")}`].join(" · "));
  showFigures();
  for await (const event of events(response)) {
    if (event.timeline) showTimeline(event.timeline);
    if (event.error) throw new Error(event.error.message);
    const text = event.delta ?? event.choices?.[0]?.delta.content;
    const shown = byId("answer").hasChildNodes() ? text : text?.trimStart();
    if (shown) byId("answer").append(shown);
    if (event.choices?.[0]?.finish_reason === "length") figures.push("cut at the token limit");
    if (event.usage) {
      const { prompt_tokens: input, completion_tokens: output, prompt_tokens_details: details } = event.usage;
      figures.push(`${input} tokens in (${details.cached_tokens} cached), ${output} out`);
      if (output > 1) figures.push(`${((1000 * (output - 1)) / (performance.now() - firstMs)).toFixed(0)} tokens/s`);
    }
  }
  showFigures();
}

function setAsking(controller) {
  asking = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("answer").dataset.hint = controller ? "Waiting for the first token…" : "";
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (asking) return;
  for (const id of ["answer", "error", "figures"]) byId(id).replaceChildren();
  byId("timeline-section").hidden = true;
  setAsking(new AbortController());
  try {
    await ask(asking.signal);
  } catch (error) {
    byId("error").textContent = asking.signal.aborted ? "Stopped." : error.message;
  }
  setAsking(null);
});
byId("stop").addEventListener("click", () => asking.abort());
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("ask").requestSubmit();
  }
});
byId("files").addEventListener("change", ({ target }) => {
  [...target.files].forEach(attach);
  target.value = ""; // or the same file could not be chosen again
});
addEventListener("paste", (event) => [...event.clipboardData.files].forEach(attach));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") [...event.dataTransfer.files].forEach(attach);
  });
}
