// The conversation: its turns, and the controls that add one.

let turns = []; // each has a message for the API, and the attachments in it
let asking = null;

async function startChat(question, text, fields, signal) {
  const content = [...(await Promise.all(question.files.map(contentPart))), ...(text ? [{ type: "text", text }] : [])];
  question.message = { role: "user", content };
  const options = { max_tokens: byId("max-tokens").valueAsNumber, stream_options: { include_usage: true } };
  const messages = [...turns, question].map((turn) => turn.message);
  return postJson("v1/chat/completions", { ...fields, ...options, messages }, signal);
}

function startTranscription(question, text, fields, signal) {
  if (question.files.length !== 1) throw new Error(`${fields.model} transcribes speech. Add one sound or video.`);
  const body = new FormData();
  for (const field of Object.entries({ ...fields, ...(text && { prompt: text }), file: question.files[0].file })) body.append(...field);
  return call("v1/audio/transcriptions", { method: "POST", body, signal });
}

// A question that gets no answer goes back into the box. A transcript is shown, but is no part of the chat.
async function ask(model, signal) {
  const [text, question, answer] = [byId("prompt").value, { files: takeAttachments() }, new Answer(model.name)];
  const asked = element("li", "user", element("ul", "files", ...question.files.map(previewOf)), element("p", "", text));
  byId("prompt").value = "";
  byId("turns").append(asked, answer.item);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  byId("playground").scrollIntoView({ block: "nearest" });
  const fields = { model: model.name, temperature: byId("temperature").valueAsNumber, stream: true, return_timeline: true };
  try {
    await answer.read(await (model.transcribes ? startTranscription : startChat)(question, text, fields, signal));
  } catch (error) {
    if (signal.aborted) answer.note("stopped");
    else showError(withFileNames(error.message, [...turns, question].map((turn) => turn.files)));
    if (answer.isEmpty) {
      asked.remove();
      answer.item.remove();
      byId("prompt").value = [text, byId("prompt").value].filter(Boolean).join("\n");
      question.files.forEach(listAttachment);
      return;
    }
  } finally {
    answer.end();
  }
  if (question.message) turns.push(question, { message: answer.message, files: [] });
}

function setAsking(controller) {
  asking = controller;
  byId("prompt").focus({ preventScroll: true });
  byId("send").disabled = byId("restart").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const model = chosenModel();
  if (asking) return;
  if (!model) return showError(cluster.isVisible ? "No model is being served." : byId("unseen").textContent);
  if (!byId("prompt").value.trim() && !attachments.size) return showError("Type a question, or add a file.");
  showError("");
  byId("timeline-section").hidden = true;
  setAsking(new AbortController());
  await ask(model, asking.signal);
  setAsking(null);
});
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault()); // a double click
// The box keeps the focus, also when the buttons have moved away under a double click.
let isOnActions = false;
addEventListener("mousedown", (event) => {
  if (event.detail < 2) isOnActions = byId("actions").contains(event.target);
  if (isOnActions) event.preventDefault();
});
byId("stop").addEventListener("click", () => asking?.abort());
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && asking?.abort());
byId("restart").addEventListener("click", () => {
  for (const { url } of turns.flatMap((turn) => turn.files)) URL.revokeObjectURL(url);
  turns = [];
  byId("turns").replaceChildren();
  byId("timeline-section").hidden = true;
  showError("");
  byId("prompt").focus();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("ask").requestSubmit();
  }
});
